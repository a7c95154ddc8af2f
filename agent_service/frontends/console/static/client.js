// Calls to the service. Each carries the session's key, without which its cookie is worth nothing.

import { showTimes } from "./times.js";

export const KEY = "workcell-session";
export const NOT_A_PAGE = "This address is not a page of the console.";
const FIRST_RETRY_MS = 250;
const LONGEST_RETRY_MS = 5000;
const PASSING_CODES = ["UNAVAILABLE", "DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED"];

// The only way from text to elements. It is for what the service's templates rendered.
const rules = { createHTML: (html) => html };
const policy = window.trustedTypes?.createPolicy("console", rules) ?? rules;

export class ConsoleError extends Error {
  /** `status` is 0 if the service could not be reached. */
  constructor(status, { code = "", reason = "", message }) {
    super(message);
    Object.assign(this, { status, code, reason });
  }

  get mayPass() {
    return this.status === 0 || this.status >= 500 || PASSING_CODES.includes(this.code);
  }
}

export function fragment(html) {
  const template = document.createElement("template");
  template.innerHTML = policy.createHTML(html);
  showTimes(template.content);
  return template.content;
}

/** Whether the reply is one of the console's pages, and not, say, a proxy's own error page. */
export function isPage(response) {
  const has = (name, text) => response.headers.get(name)?.includes(text);
  return has("content-type", "text/html") && has("content-security-policy", "trusted-types console");
}

/** A link can lead to any address, and a patch or a command's output must never become elements. */
export async function htmlOf(response) {
  if (!isPage(response)) throw new Error(NOT_A_PAGE);
  return response.text();
}

/** With `errorPages`, it gives an error's page instead of throwing. */
export async function request(url, { errorPages, headers, ...options } = {}) {
  const key = localStorage.getItem(KEY);
  let response;
  try {
    response = await fetch(url, { ...options, headers: { ...headers, [KEY]: key ?? "none" } });
  } catch (error) {
    if (options.signal?.aborted) throw error;
    throw new ConsoleError(0, { message: "The service does not answer. It may be restarting." });
  }
  if (response.ok || (errorPages && isPage(response))) return response;
  const body = await response.json().catch(() => ({}));
  const unexplained = { message: `The service answered with status ${response.status}.` };
  throw noted(new ConsoleError(response.status, body.error ?? unexplained), key);
}

function noted(error, key) {
  // Another tab may have signed in anew since the request left.
  if (error.reason === "SESSION_ENDED" && key === localStorage.getItem(KEY)) {
    localStorage.removeItem(KEY);
    window.dispatchEvent(new CustomEvent("signedout", { detail: error.message }));
  }
  return error;
}

export async function download(url, name) {
  const bytes = await (await request(url)).blob();
  // Under its own type, a file that a model wrote could be opened as a page of this origin.
  const href = URL.createObjectURL(new Blob([bytes], { type: "application/octet-stream" }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** Server-sent events. An EventSource can't send the key. It ends quietly when `signal` aborts. */
export async function* events(url, { signal, lastEventId, onState } = {}) {
  let delay = FIRST_RETRY_MS;
  while (!signal?.aborted) {
    const key = localStorage.getItem(KEY);
    try {
      const headers = { accept: "text/event-stream" };
      if (lastEventId) headers["last-event-id"] = lastEventId;
      const response = await request(url, { signal, headers });
      onState?.("live");
      if (response.status === 204) return;
      for await (const message of messages(response.body)) {
        if (message.event === "error") throw noted(new ConsoleError(200, message.data.error), key);
        lastEventId = message.id ?? lastEventId;
        delay = FIRST_RETRY_MS;
        yield message;
      }
      return;
    } catch (error) {
      if (signal?.aborted) return;
      if (!error.mayPass) throw error;
    }
    onState?.("reconnecting");
    await new Promise((resolve) => setTimeout(resolve, delay));
    delay = Math.min(2 * delay, LONGEST_RETRY_MS);
  }
}

async function* messages(body) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  try {
    for (;;) {
      const { value, done } = await reader.read().catch(() => {
        throw new ConsoleError(0, { message: "The connection broke." });
      });
      if (done) return;
      const blocks = (rest + value).split("\n\n");
      rest = blocks.pop();
      for (const block of blocks.filter((each) => !each.startsWith(":"))) {
        const fields = Object.fromEntries(block.split("\n").map((line) => line.split(/: (.*)/s)));
        yield { event: fields.event, id: fields.id, data: JSON.parse(fields.data) };
      }
    }
  } finally {
    reader.cancel().catch(() => {});
  }
}
