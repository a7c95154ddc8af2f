// Starts the console, and gives links, buttons and forms on every page their behaviour.

import { KEY, download } from "./client.js";
import { submit, whileBusy } from "./forms.js";
import { followHistory, navigate, refresh, showSignIn, toast } from "./navigation.js";
import { signInWithLink, signInWithToken, signOut } from "./session.js";
import { showTimes } from "./times.js";

const THEME = "workcell-theme";
const TIMES_MS = 20_000;

function applyTheme() {
  document.documentElement.dataset.theme = localStorage.getItem(THEME) ?? "";
}

function tell(error) {
  toast(error.message);
}

async function copy(text) {
  if (!navigator.clipboard) throw new Error("The browser lets only HTTPS pages copy.");
  await navigator.clipboard.writeText(text);
  toast("Copied.");
}

function follow(link, event) {
  if (link.origin !== location.origin || !`${link.pathname}/`.startsWith("/console/")) return;
  if (link.hasAttribute("download")) {
    event.preventDefault();
    download(link.href, link.download).catch(tell);
    return;
  }
  const opensElsewhere = link.target || event.metaKey || event.ctrlKey || event.shiftKey;
  const isAnchor = link.hash && link.href.split("#")[0] === location.href.split("#")[0];
  if (opensElsewhere || isAnchor) return;
  event.preventDefault();
  navigate(link.href);
}

document.addEventListener("click", (event) => {
  const target = event.target.closest("a[href], button");
  if (!target || event.defaultPrevented) return;
  if (target.matches("a")) follow(target, event);
  else if ("copy" in target.dataset) copy(target.dataset.copy).catch(tell);
  else if ("refresh" in target.dataset) refresh();
  else if ("signOut" in target.dataset) signOut().catch(tell);
  else if (target.matches(".account")) {
    document.getElementById("theme").value = document.documentElement.dataset.theme;
  }
});

document.addEventListener("submit", (event) => {
  const form = event.target;
  if (event.defaultPrevented || form.method === "dialog") return;
  event.preventDefault();
  if (form.matches(".sign-in")) whileBusy(form, () => signInWithToken(form.token.value));
  else submit(form, event.submitter);
});

document.addEventListener("change", ({ target }) => {
  if (target.id !== "theme") return;
  localStorage.setItem(THEME, target.value);
  applyTheme();
});

document.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey) && event.target.form) {
    event.preventDefault();
    event.target.form.requestSubmit();
  }
});

// Another tab has signed in or out, or chosen a theme.
addEventListener("storage", ({ key }) => (key === KEY ? refresh() : applyTheme()));
addEventListener("signedout", ({ detail }) => showSignIn(detail));
addEventListener("hashchange", signInWithLink);
setInterval(() => showTimes(document), TIMES_MS);

applyTheme();
followHistory();
if (!(await signInWithLink())) refresh();
