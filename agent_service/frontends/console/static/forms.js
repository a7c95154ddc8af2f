// Sends forms with the session's key, and shows what comes of them.

import { isPage, request } from "./client.js";
import { AS_PAGE, confirm, navigate, showReply } from "./navigation.js";

export async function submit(form, submitter) {
  const body = new URLSearchParams(new FormData(form, submitter));
  const action = submitter?.getAttribute("formaction") ?? form.action;
  if (form.method === "get") {
    const query = new URLSearchParams([...body].filter(([, value]) => value));
    return navigate(new URL(action, location).pathname + (query.size ? `?${query}` : ""));
  }
  const question = submitter?.dataset.confirm ?? form.dataset.confirm;
  if (question && !(await confirm(question))) return;
  await whileBusy(form, async () => {
    const response = await request(action, { ...AS_PAGE, method: "POST", body });
    if (!form.isConnected) return; // the user has gone on to another page
    if (isPage(response)) return showReply(response);
    form.reset();
    form.dispatchEvent(new Event("sent", { bubbles: true }));
  });
}

/** Keeps the form from being sent twice meanwhile, and shows in it what `work` throws. */
export async function whileBusy(form, work) {
  if (form.ariaBusy) return;
  const focused = document.activeElement;
  const buttons = [...form.querySelectorAll("button:enabled")];
  const alert = form.querySelector(".form-error") ?? form.appendChild(document.createElement("p"));
  Object.assign(alert, { role: "alert", textContent: "" }).classList.add("form-error");
  form.ariaBusy = "true";
  for (const button of buttons) button.disabled = true;
  try {
    await work();
  } catch (error) {
    alert.textContent = error.message;
    alert.scrollIntoView({ block: "nearest" }); // Ctrl+Enter sends a long form from its top
  } finally {
    form.ariaBusy = null;
    for (const button of buttons) button.disabled = false;
    if (document.activeElement === document.body) focused.focus();
  }
}
