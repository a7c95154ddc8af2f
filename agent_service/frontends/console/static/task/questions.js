// The approvals and questions that a task waits for.

// A second click on one question's button must not answer the next, which takes its place.
const READING_MS = 600;

export class Questions {
  #list;
  #timer;

  constructor(list) {
    this.#list = list;
    this.#holdAnswers();
  }

  get first() {
    return this.#list.firstElementChild;
  }

  /** Those that are shown already stay as they are, with whatever was typed into them. */
  update(pending) {
    const shown = [...this.#list.children];
    const isIn = (list, { id }) => list.some((each) => each.id === id);
    const gone = shown.filter((question) => !isIn(pending, question));
    const added = pending.filter((question) => !isIn(shown, question));
    if (!gone.length && !added.length) return;
    const hadFocus = [this.#list, ...gone].some((each) => each.contains(document.activeElement));
    for (const question of gone) question.remove();
    this.#list.append(...added);
    // The keyboard's place is kept, but never on a button.
    if (hadFocus && gone.length) this.#list.focus({ preventScroll: true });
    this.#holdAnswers();
  }

  #holdAnswers() {
    const disable = (disabled) => {
      for (const button of this.#list.querySelectorAll("form button")) button.disabled = disabled;
    };
    disable(true);
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => disable(false), READING_MS);
  }
}
