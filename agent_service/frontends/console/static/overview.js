// The overview's pages: filters that apply at once, and lists that keep themselves up to date.

import { fragment, htmlOf, request } from "./client.js";

const FIRST_POLL_MS = 2000;
// Every poll's calls are in the audit log, so a page on which nothing changes asks less often.
const SLOWEST_POLL_MS = 30_000;

export default function (main, signal) {
  const on = (target, type, listener) => target.addEventListener(type, listener, { signal });
  on(main, "change", ({ target }) => target.matches("select") && target.form.requestSubmit());
  on(document, "keydown", (event) => {
    const search = main.querySelector("#search");
    const isTyping = event.target.matches("input, select, textarea");
    if (event.key !== "/" || !search || isTyping || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    search.select();
    search.focus();
  });
  main.querySelector(".tabs [aria-current]")?.scrollIntoView({ block: "nearest", inline: "center" });

  if (!main.querySelector("[data-live]")) return;
  const poll = poller(main, signal);
  on(main, "sent", poll);
  on(document, "visibilitychange", poll);
}

/** Starts polling, and gives a function that polls at once. */
function poller(main, signal) {
  const stale = main.querySelector("#stale");
  let [delay, timer, latest, shown] = [FIRST_POLL_MS, 0, 0, ""];

  async function poll() {
    clearTimeout(timer);
    if (signal.aborted || document.hidden) return;
    const turn = ++latest;
    try {
      const headers = { "workcell-refresh": "1" };
      const html = await htmlOf(await request(location.href, { headers, signal }));
      if (turn !== latest) return;
      stale.replaceChildren();
      if (html === shown) delay = Math.min(1.5 * delay, SLOWEST_POLL_MS);
      else if (update(main, fragment(html))) [shown, delay] = [html, FIRST_POLL_MS];
    } catch (error) {
      if (turn !== latest) return;
      const badge = { className: "badge warn", textContent: "Not up to date", title: error.message };
      if (!stale.firstChild) stale.append(Object.assign(document.createElement("span"), badge));
    }
    timer = setTimeout(poll, delay);
  }

  timer = setTimeout(poll, delay);
  return poll;
}

/** Gives false if the user is in the middle of something that it would undo. */
function update(main, fresh) {
  const inUse = "dialog[open], form[aria-busy], [data-live] :active, [data-live] :focus:not([id])";
  if (document.querySelector(inUse) || !getSelection().isCollapsed) return false;
  const [focused, scrolled] = [document.activeElement.id, main.querySelector(".tabs")?.scrollLeft];
  for (const region of main.querySelectorAll("[data-live]")) {
    const next = fresh.getElementById(region.id);
    if (!region.isEqualNode(next)) region.replaceWith(next);
  }
  main.querySelector(".tabs")?.scrollTo(scrolled, 0);
  document.getElementById(focused)?.focus({ preventScroll: true });
  return true;
}
