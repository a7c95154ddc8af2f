// Keeps the end of a growing page in view, until the reader scrolls away from it.

const NEAR_PX = 48;

export class Follower {
  #isFollowing = false;
  #isEnabled = false;
  #button;

  constructor(content, button, signal) {
    this.#button = button;
    button.addEventListener("click", () => this.follow());
    // What the reader unfolds must not be pushed out of view.
    content.addEventListener("click", ({ target }) => {
      if (target.closest("summary, [data-load]")) this.stop();
    });
    let last = scrollY;
    const onScroll = () => {
      const isAtEnd = document.documentElement.scrollHeight - scrollY - innerHeight < NEAR_PX;
      if (isAtEnd || scrollY < last) this.#set(isAtEnd);
      last = scrollY;
    };
    addEventListener("scroll", onScroll, { passive: true, signal });
    const sizes = new ResizeObserver(() => {
      if (this.isFollowing) scrollTo(0, document.documentElement.scrollHeight);
      last = scrollY; // the page has moved by itself, and not the reader
      this.#set(this.#isFollowing);
    });
    sizes.observe(content);
    signal.addEventListener("abort", () => sizes.disconnect());
  }

  get isFollowing() {
    return this.#isEnabled && this.#isFollowing;
  }

  set isEnabled(value) {
    this.#isEnabled = value;
    this.#set(this.#isFollowing);
  }

  follow() {
    this.#set(true);
    scrollTo(0, document.documentElement.scrollHeight);
  }

  stop() {
    this.#set(false);
  }

  #set(isFollowing) {
    this.#isFollowing = isFollowing;
    const hasMoreBelow = document.documentElement.scrollHeight > scrollY + innerHeight + NEAR_PX;
    this.#button.hidden = isFollowing || !this.#isEnabled || !hasMoreBelow;
  }
}
