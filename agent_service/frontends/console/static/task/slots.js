// Places the HTML that the service renders. An element with `data-slot` can be updated by name.

import { fragment, htmlOf, request } from "../client.js";

export class Slots {
  #byName = new Map();

  constructor(root) {
    this.#register(root);
  }

  get(name) {
    return this.#byName.get(name);
  }

  /** Moves an update's content to the slot that it names, and gives that slot. */
  apply(update) {
    const { append, replace } = update.dataset;
    const slot = this.get(append ?? replace);
    if (!slot) return undefined;
    this.#register(update);
    if (replace) slot.replaceChildren(...update.childNodes);
    else slot.append(...update.childNodes);
    return slot;
  }

  #register(root) {
    for (const slot of root.querySelectorAll("[data-slot]")) {
      this.#byName.set(slot.dataset.slot, slot);
    }
  }
}

export async function fetchHtml(address, signal) {
  return fragment(await htmlOf(await request(address, { signal })));
}

export function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

/** Says what went wrong, beside a button that calls `retry`. */
export function failure(error, retry) {
  const button = element("button", "small", "Try again");
  button.addEventListener("click", retry, { once: true });
  const notice = element("div", "notice bad row", error.message, button);
  notice.role = "alert";
  return notice;
}

/** Puts what is at the address in place of an element. Resolves to whether it came. */
export async function loadInPlace(old, address, signal) {
  if (old.ariaBusy) return false;
  old.ariaBusy = "true";
  try {
    const loaded = await fetchHtml(address, signal);
    const [first, hadFocus] = [loaded.firstElementChild, old.contains(document.activeElement)];
    old.replaceWith(loaded);
    if (hadFocus) Object.assign(first, { tabIndex: -1 }).focus({ preventScroll: true });
    first.dispatchEvent(new Event("loaded", { bubbles: true }));
    return true;
  } catch (error) {
    const notice = failure(error, () => {
      notice.replaceWith(old);
      loadInPlace(old, address, signal);
    });
    old.replaceWith(notice);
    return false;
  } finally {
    old.ariaBusy = null;
  }
}
