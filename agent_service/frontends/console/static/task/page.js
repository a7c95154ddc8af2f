// A task's page: which view is shown, and what changes as the task goes on.

import { toast } from "../navigation.js";
import { Activity } from "./activity.js";
import { Changes } from "./changes.js";
import { Outbox } from "./outbox.js";
import { Questions } from "./questions.js";
import { Follower } from "./scrolling.js";
import { Slots, element, failure, fetchHtml, loadInPlace } from "./slots.js";

const STATE_RETRY_MS = 2000;
const UNFINISHED = { queued: "Waiting for a free slot", running: "Working", waiting: "Waiting" };

export default function (main, signal) {
  return new TaskPage(main.querySelector(".task"), signal).start();
}

class TaskPage {
  #isReconnecting = false;
  #stateRequests = 0;
  #caughtUp;

  constructor(root, signal) {
    Object.assign(this, { root, signal, title: document.title });
    this.slots = new Slots(root);
    this.activity = new Activity(this.find(".activity"), this.slots, signal);
    this.changes = new Changes(this.find(".changes"), signal);
    this.questions = new Questions(this.find(".questions"));
    this.outbox = new Outbox(this.find(".outbox"), this.find(".timeline"));
    this.follower = new Follower(this.find(".timeline"), this.find(".to-latest"), signal);
  }

  find(selector) {
    return this.root.querySelector(selector);
  }

  get isFinished() {
    return !(this.root.dataset.status in UNFINISHED);
  }

  async start() {
    this.root.addEventListener("click", (event) => this.#onClick(event));
    this.root.addEventListener("submit", ({ target }) => {
      if (target.matches(".composer:not([aria-busy])")) this.outbox.sending(target.text.value.trim());
    });
    this.root.addEventListener("sent", ({ target }) => this.#onSent(target));
    addEventListener("hashchange", () => this.#showLinked(), { signal: this.signal });
    this.#showProgress();
    if (!this.isFinished && !location.hash) this.follower.follow();
    await this.#showLinked();
  }

  #onClick({ target }) {
    const control = target.closest("button, a");
    if (control?.dataset.load) {
      const { load, replaces } = control.dataset;
      loadInPlace(replaces ? control.closest(replaces) : control, load, this.signal);
    } else if (control?.matches(".rewind")) {
      const dialog = this.find(".rewind-dialog");
      dialog.querySelector(".step-number").textContent = control.dataset.step;
      dialog.querySelector("form").at_sequence.value = control.closest(".step").dataset.sequence;
      dialog.showModal();
    } else if (control?.matches(".to-composer")) {
      this.find(".composer textarea").focus();
    } else if (control?.matches(".close")) {
      control.closest("dialog").close();
    } else if (control?.hash && control.href === location.href) {
      this.#showLinked(); // no `hashchange` comes
    }
  }

  #onSent(form) {
    if (form.matches(".composer")) {
      form.form_id.value = crypto.getRandomValues(new Uint32Array(4)).join("-");
      this.outbox.sent();
      this.follower.follow();
    } else if (form.matches(".cancel")) {
      toast("Cancelling. The task stops its commands, and keeps its patch.");
    } else {
      this.find(".questions").focus({ preventScroll: true });
      // Reading the question may have scrolled the page, but its answer leads on.
      if (this.find(".questions").children.length <= 1) this.follower.follow();
    }
    this.#updateState();
  }

  /** The URL's fragment names the view, and maybe a step, a file or a line in it. */
  async #showLinked() {
    const id = location.hash.slice(1);
    const target = await this.#showView(id);
    if (this.signal.aborted || id !== location.hash.slice(1)) return;
    if (target) reveal(target);
    else if (/^(step|file)-/.test(id)) toast(`This task has no such ${id.split("-")[0]}.`);
  }

  /** Resolves to the element with this id, once the view has loaded. */
  async #showView(id) {
    const isOfActivity = /^(activity$|step-|branch-|question-)/.test(id);
    const view = this.find(".tabs") && !isOfActivity ? "changes" : "activity";
    for (const section of this.root.querySelectorAll(".view")) {
      section.hidden = !section.classList.contains(view);
    }
    for (const tab of this.root.querySelectorAll(".tabs a")) {
      tab.ariaCurrent = tab.hash === `#${view}` ? "page" : null;
    }
    this.follower.isEnabled = view === "activity" && !this.isFinished;
    if (id) this.follower.stop();

    if (view === "changes") return this.changes.find(id);
    await (this.#caughtUp ??= this.#followActivity());
    return document.getElementById(id);
  }

  /** Resolves once the events that were stored already are shown. */
  #followActivity() {
    return new Promise((caughtUp) => {
      const onStored = ({ isCurrent, changesState }) => {
        this.#showProgress();
        this.outbox.update();
        if (!isCurrent) return;
        this.find(".timeline > .loading")?.remove();
        caughtUp();
        // No event says that a task has left the queue.
        const mayHaveChanged = changesState || this.root.dataset.status !== "running";
        if (mayHaveChanged && !this.isFinished) this.#updateState();
      };
      const onConnection = (state) => {
        this.#isReconnecting = state === "reconnecting";
        this.#showProgress();
        // It may have changed while the stream was away.
        if (state === "live" && !this.isFinished) this.#updateState();
      };
      const follow = () =>
        this.activity.follow(this.root.dataset.events, { onStored, onConnection }).catch((error) => {
          const notice = failure(error, () => {
            notice.remove();
            follow();
          });
          this.find(".timeline > .loading")?.remove();
          this.find(".questions").before(notice);
        });
      follow();
    });
  }

  /** One request at a time, and one more if anything happened meanwhile. */
  async #updateState() {
    if (this.#stateRequests++) return;
    while (this.#stateRequests && !this.signal.aborted && !this.isFinished) {
      const asked = this.#stateRequests;
      try {
        this.#showState(await fetchHtml(this.root.dataset.state, this.signal));
        this.#stateRequests -= asked;
      } catch (error) {
        if (!error.mayPass) break; // the stream meets the same error, and shows it
        await new Promise((resolve) => setTimeout(resolve, STATE_RETRY_MS));
      }
    }
    this.#stateRequests = 0;
  }

  #showState(updates) {
    const [draft, wasFollowing] = [this.find(".composer textarea"), this.follower.isFollowing];
    const isTyping = document.activeElement === draft;
    this.questions.update([...updates.querySelector("[data-questions]").children]);
    const { status } = updates.querySelector("[data-status]").dataset;
    if (status !== this.root.dataset.status) {
      this.root.dataset.status = status;
      for (const update of [...updates.children]) this.slots.apply(update);
    }
    this.#showProgress();
    if (!this.isFinished) return;

    // What was meant to steer the task can still be sent, as a follow-up.
    const unsent = [...this.outbox.takeUnread(), draft.value].filter(Boolean);
    this.find(".composer textarea").value = unsent.join("\n\n");
    if (isTyping) this.find(".composer textarea").focus({ preventScroll: true });
    if (wasFollowing) {
      history.replaceState(null, "", location.pathname + location.search);
      scrollTo(0, 0);
    } else if (!location.hash) {
      history.replaceState(null, "", "#activity"); // the reader keeps their place
    }
    this.follower.stop();
    this.#showView(location.hash.slice(1));
  }

  #showProgress() {
    const question = this.questions.first;
    const doing = this.find(".doing");
    let text = this.isFinished ? "" : UNFINISHED[this.root.dataset.status];
    const planned = this.slots.get("plan-main").querySelector("[data-state=in_progress] > bdi");
    if (planned && text === UNFINISHED.running) text += `: ${planned.textContent}`;
    if (question) text = "Needs your answer";
    if (this.#isReconnecting) text = "Connection lost. Reconnecting…";
    const href = question && !this.#isReconnecting ? `#${question.id}` : "";
    if (doing.textContent !== text || doing.dataset.href !== href) {
      doing.replaceChildren(href ? Object.assign(element("a", "", text), { href }) : text);
      Object.assign(doing.dataset, { href, tone: href || this.#isReconnecting ? "warn" : "" });
    }
    if (!this.signal.aborted) document.title = question ? `● ${this.title}` : this.title;
    this.find(".progress .spent").textContent = this.isFinished ? "" : describe(this.activity.spent);
  }
}

function describe({ steps, tokens, cost, unpriced }) {
  if (!steps) return "";
  const compact = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });
  const price = unpriced ? "cost unknown" : `$${cost.toFixed(cost < 0.01 ? 4 : 2)} so far`;
  const used = compact.format(tokens).replace("K", "k");
  return `Step ${steps.toLocaleString("en")} · ${used} tokens · ${price}`;
}

function reveal(target) {
  document.querySelector(".linked")?.classList.remove("linked");
  target.classList.add("linked");
  for (let at = target; (at = at.closest("details")); at = at.parentElement) at.open = true;
  if (target.matches(".step")) {
    for (const call of target.querySelectorAll(":scope > .call")) call.open = true;
  }
  target.tabIndex = -1;
  target.focus({ preventScroll: true });
  target.scrollIntoView({ block: target.matches(".line") ? "center" : "start" });
}
