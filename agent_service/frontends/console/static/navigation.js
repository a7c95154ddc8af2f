// Fetches pages and puts them in the shell, each with its own styles and script.

import { KEY, NOT_A_PAGE, fragment, htmlOf, request } from "./client.js";

const STATIC = "/console/static/";
const TOAST_MS = 5000;
export const AS_PAGE = { headers: { accept: "text/html" }, errorPages: true };

const stylesheets = new Map();
let loading = new AbortController();
let showing = new AbortController();
let shownUrl = "";

export function navigate(url, { replace = false } = {}) {
  remember(url, replace);
  return load({ scroll: 0 });
}

/** Shows the present URL anew, and keeps the reader's place. */
export function refresh() {
  return load({ scroll: scrollY, quietly: true });
}

/** Shows the page that a form led to. */
export async function showReply(response) {
  const html = await htmlOf(response);
  const isNew = response.redirected && response.url !== location.href.split("#")[0];
  if (isNew) remember(response.url, false);
  await show(fragment(html), restart(), { scroll: isNew ? 0 : scrollY });
}

/** It stays at the URL, so a shared link leads on to its page. */
export function showSignIn(message = "") {
  return showTemplate("sign-in", message);
}

export function toast(text) {
  const element = Object.assign(document.createElement("p"), { textContent: text });
  document.getElementById("toasts").append(element);
  setTimeout(() => element.remove(), TOAST_MS);
}

/** Resolves to whether the user agreed. */
export function confirm(question) {
  const dialog = document.getElementById("confirm");
  document.getElementById("question").textContent = question;
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes"), { once: true });
  });
}

export function followHistory() {
  addEventListener("popstate", ({ state }) => {
    if (location.pathname + location.search !== shownUrl) load({ scroll: state?.scroll ?? 0 });
  });
}

function remember(url, replace) {
  history.replaceState({ ...history.state, scroll: scrollY }, "");
  const isSame = new URL(url, location).href === location.href;
  history[replace || isSame ? "replaceState" : "pushState"](null, "", url);
}

function restart() {
  loading.abort();
  loading = new AbortController();
  return loading.signal;
}

async function load(placing) {
  if (!localStorage.getItem(KEY)) return showSignIn();
  const signal = restart();
  document.body.ariaBusy = "true";
  try {
    const response = await request(location.pathname + location.search, { ...AS_PAGE, signal });
    if (response.redirected) history.replaceState(null, "", response.url + location.hash);
    await show(fragment(await htmlOf(response)), signal, placing);
  } catch (error) {
    if (!signal.aborted) await showTemplate("failure", error.message);
  }
}

function showTemplate(id, message) {
  const content = document.getElementById(id).content.cloneNode(true);
  content.querySelector("[role=alert]").textContent = message;
  return show(content, restart(), { scroll: 0 });
}

async function show(content, signal, { scroll, quietly = false }) {
  const main = content.querySelector("main");
  if (!main) throw new Error(NOT_A_PAGE);
  const { title, script, styles = "" } = main.dataset;
  const wanted = styles.split(" ").filter(Boolean);
  const [module] = await Promise.all([script && import(STATIC + script), ...wanted.map(addStyles)]);
  if (signal.aborted) return;

  const [isFirst, focused] = [!shownUrl, document.activeElement?.id];
  showing.abort();
  showing = new AbortController();
  shownUrl = location.pathname + location.search;
  for (const [name, { link }] of stylesheets) link.media = wanted.includes(name) ? "" : "not all";
  document.getElementById("page").replaceChildren(content);
  document.title = `${title} · Workcell`;
  document.body.ariaBusy = null;

  // Focus moves as it would on a page load, so that a screen reader starts at the new content.
  const kept = focused && document.getElementById(focused);
  const start = main.querySelector("[autofocus]") ?? (isFirst || quietly ? null : main);
  (kept || start)?.focus({ preventScroll: true });
  const anchor = !scroll && location.hash && document.getElementById(location.hash.slice(1));
  if (anchor) anchor.scrollIntoView();
  else scrollTo(0, scroll);
  Promise.resolve(module?.default?.(main, showing.signal)).catch(reportUnless(showing.signal));
}

function reportUnless(signal) {
  return (error) => signal.aborted || reportError(error);
}

function addStyles(name) {
  if (!stylesheets.has(name)) {
    const link = document.createElement("link");
    const loaded = new Promise((resolve, reject) => {
      link.onload = resolve;
      link.onerror = () => {
        stylesheets.delete(name);
        link.remove();
        reject(new Error("The page's styles did not load."));
      };
    });
    document.head.append(Object.assign(link, { rel: "stylesheet", href: STATIC + name }));
    stylesheets.set(name, { link, loaded });
  }
  return stylesheets.get(name).loaded;
}
