// The messages that were sent from this page, until the agent reads them.

import { element } from "./slots.js";

export class Outbox {
  #list;
  #timeline;
  #sending;
  #unread = [];

  constructor(list, timeline) {
    [this.#list, this.#timeline] = [list, timeline];
  }

  /** The agent may read a message before the reply to its sending comes, so this is noted first. */
  sending(text) {
    const due = Math.max(this.#readCount, this.#unread.at(-1)?.due ?? 0) + 1;
    this.#sending = { text, due };
  }

  sent() {
    const { text, due } = this.#sending;
    const title = element("b", "", "Sent. The agent reads it before its next step.");
    const shown = element("div", "message", element("div", "", title, element("p", "", text)));
    this.#unread.push({ shown: this.#list.appendChild(shown), text, due });
    this.update();
  }

  update() {
    while (this.#unread.length && this.#unread[0].due <= this.#readCount) {
      this.#unread.shift().shown.remove();
    }
  }

  /** Empties it, and gives the texts that were not read. */
  takeUnread() {
    this.#list.replaceChildren();
    return this.#unread.splice(0).map(({ text }) => text);
  }

  get #readCount() {
    return this.#timeline.querySelectorAll(".message.read").length;
  }
}
