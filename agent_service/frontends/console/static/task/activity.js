// Follows a task's events, and keeps the list of its steps.

import { events, fragment } from "../client.js";
import { element, loadInPlace } from "./slots.js";

const LIVE_CHARS = 8000;
const LIVE_OUTPUT_LINES = 12;
const RESUME_MS = 1000;
const NEARLY_SEEN = "1000px 0px";

export class Activity {
  spent = { steps: 0, tokens: 0, cost: 0, unpriced: false };
  #root;
  #slots;
  #signal;
  #lastEventId;
  #live = new Map();
  // The service works out a step's diff on request, so only those near the screen are asked for.
  #unseen = new IntersectionObserver((entries) => this.#loadSeen(entries), { rootMargin: NEARLY_SEEN });

  constructor(root, slots, signal) {
    [this.#root, this.#slots, this.#signal] = [root, slots, signal];
    root.addEventListener("toggle", ({ target }) => this.#loadUnfolded(target), { capture: true });
    signal.addEventListener("abort", () => this.#unseen.disconnect());
  }

  /** Resolves after the task's last event, or when the user leaves. After an error it can go on. */
  async follow(address, { onStored, onConnection }) {
    const onState = (state) => {
      for (const name of this.#live.keys()) this.#settle(name); // it would have a gap
      onConnection(state);
    };
    while (!this.#signal.aborted) {
      const signal = await whileVisible(this.#signal);
      const stream = events(address, { signal, onState, lastEventId: this.#lastEventId });
      for await (const { event, data, id } of stream) {
        if (event === "live") {
          this.#showLive(data);
          continue;
        }
        this.#lastEventId = id;
        this.#showStored(data);
        onStored(data);
        if (data.isLast) return;
      }
      // A proxy may end a reply as if it were whole.
      if (!signal.aborted) await new Promise((resolve) => setTimeout(resolve, RESUME_MS));
    }
  }

  #showStored({ html, step, tokens, cost, unpriced }) {
    for (const update of [...fragment(html).children]) {
      const { settles, sequence, opens } = update.dataset;
      for (const name of settles?.split(" ") ?? []) this.#settle(name);
      const diff = update.querySelector("[data-when-seen]");
      const slot = this.#slots.apply(update);
      if (!slot) continue;
      if (diff) this.#unseen.observe(diff);
      // A step ends with its last result, and that is the event to rewind to.
      if (sequence) slot.closest(".step").dataset.sequence = sequence;
      if (opens) slot.closest("details").open = true;
      if (slot.matches(".call-body")) this.#loadUnfolded(slot.parentElement);
    }
    // Whatever is still being written stays last.
    for (const [name, live] of this.#live) this.#slots.get(name).append(live);
    this.spent.steps = Math.max(this.spent.steps, step);
    this.spent.tokens += tokens;
    this.spent.cost += cost;
    this.spent.unpriced ||= unpriced;
  }

  #showLive({ slot: name, text, isOutput, isFirst }) {
    const className = isOutput ? "live output" : "live";
    if (isFirst || this.#live.get(name)?.className !== className) this.#settle(name);
    if (!this.#live.has(name)) {
      const made = this.#slots.get(name)?.appendChild(element(isOutput ? "pre" : "p", className));
      if (!made) return;
      this.#live.set(name, made);
    }
    const live = this.#live.get(name);
    const all = (live.textContent + text).slice(-LIVE_CHARS);
    live.textContent = isOutput ? all.split("\n").slice(-LIVE_OUTPUT_LINES).join("\n") : all;
  }

  /** A stored event has all of what was shown live. */
  #settle(name) {
    this.#live.get(name)?.remove();
    this.#live.delete(name);
  }

  #loadSeen(entries) {
    for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
      this.#unseen.unobserve(target);
      loadInPlace(target, target.dataset.whenSeen, this.#signal);
    }
  }

  #loadUnfolded(details) {
    if (!details.open || !this.#root.contains(details)) return;
    for (const part of details.querySelectorAll(":scope > .call-body > [data-lazy]")) {
      loadInPlace(part, part.dataset.lazy, this.#signal);
    }
  }
}

/** Waits until the tab is visible, and gives a signal that aborts when it is hidden again.
 * A browser opens only six connections to a host, so six hidden tabs would stall every other. */
async function whileVisible(signal) {
  const change = (listener) =>
    document.addEventListener("visibilitychange", listener, { once: true, signal });
  if (document.hidden) await new Promise(change);
  const hidden = new AbortController();
  change(() => hidden.abort());
  return AbortSignal.any([signal, hidden.signal]);
}
