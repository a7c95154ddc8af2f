// The patch: its list of files, and the unified and split layouts.

import { element, failure, fetchHtml, loadInPlace } from "./slots.js";

const LAYOUT = "workcell-diff-layout";
const VIEWED = "workcell-viewed-";
const NARROW = matchMedia("(max-width: 960px)");

export class Changes {
  #root;
  #signal;
  #loaded;

  constructor(root, signal) {
    [this.#root, this.#signal] = [root, signal];
    root.addEventListener("click", ({ target }) => {
      const { layout, changes } = target.closest("button")?.dataset ?? {};
      if (changes) this.#loaded = this.#load(changes);
      if (layout) localStorage.setItem(LAYOUT, layout);
      if (layout) this.#layOut();
    });
    root.addEventListener("input", ({ target }) => {
      if (target.type === "search") this.#filter(target.value);
      else this.#markViewed(target.closest(".file"), target.checked);
    });
    root.addEventListener("loaded", () => this.#layOut());
    NARROW.addEventListener("change", () => this.#layOut(), { signal });
  }

  /** Gives the file or the line with this id, once as much of the patch as that needs is shown. */
  async find(id) {
    await (this.#loaded ??= this.#load(this.#root.dataset.address));
    const name = id.replace(/-[LR]\d+$/, "");
    if (!name.startsWith("file-")) return byId(id);
    const file = byId(name) ?? this.#root.querySelector(`[data-old-id="${CSS.escape(name)}"]`);
    const isWanted = (more) => (id === name ? !more.previousElementSibling : !byId(id));
    for (let more; (more = file?.querySelector("[data-load]")) && isWanted(more); ) {
      if (!(await loadInPlace(more, more.dataset.load, this.#signal))) break;
    }
    return byId(id) ?? file;
  }

  async #load(address) {
    const hadFocus = this.#root.contains(document.activeElement);
    const waiting = element("p", "loading", element("span", "spinner"), " Loading the patch…");
    this.#root.replaceChildren(waiting);
    try {
      this.#root.replaceChildren(await fetchHtml(address, this.#signal));
      this.#layOut();
      this.#showViewed();
      if (hadFocus) this.#root.querySelector("[aria-pressed=true]").focus();
    } catch (error) {
      this.#root.replaceChildren(failure(error, () => (this.#loaded = this.#load(address))));
    }
  }

  #filter(text) {
    const files = [...this.#root.querySelectorAll(".file")];
    const entries = this.#root.querySelectorAll(".file-list li");
    for (const [index, file] of files.entries()) {
      const path = file.querySelector(".path").textContent;
      file.hidden = entries[index].hidden = !path.toLowerCase().includes(text.toLowerCase());
    }
    this.#root.querySelector(".no-match").hidden = files.some((file) => !file.hidden);
  }

  /** The mark belongs to the file's change, so it lasts through follow-ups that leave that alone. */
  #markViewed(file, isViewed) {
    sessionStorage[isViewed ? "setItem" : "removeItem"](VIEWED + file.dataset.change, "yes");
    file.open = !isViewed;
    file.firstElementChild.scrollIntoView({ block: "nearest" });
    this.#showViewed();
  }

  #showViewed() {
    const files = [...this.#root.querySelectorAll(".file")];
    const entries = this.#root.querySelectorAll(".file-list li");
    let count = 0;
    for (const [index, file] of files.entries()) {
      const isViewed = VIEWED + file.dataset.change in sessionStorage;
      const box = file.querySelector(".viewed input");
      if (isViewed && !box.checked) file.open = false;
      box.checked = entries[index].classList.toggle("muted", isViewed);
      count += isViewed;
    }
    const summary = count ? `${count} of ${files.length} viewed` : "";
    this.#root.querySelector(".viewed-count").textContent = summary;
  }

  #layOut() {
    const isSplit = localStorage.getItem(LAYOUT) === "split" && !NARROW.matches;
    this.#root.classList.toggle("split", isSplit);
    for (const button of this.#root.querySelectorAll("[data-layout]")) {
      button.ariaPressed = String((button.dataset.layout === "split") === isSplit);
    }
    if (!isSplit) return;
    // An unchanged line is sent once, and stands on both sides.
    for (const line of this.#root.querySelectorAll(".line.same:not(.left, .left + .line)")) {
      const twin = line.cloneNode(true);
      twin.removeAttribute("id");
      twin.classList.add("left");
      twin.ariaHidden = "true";
      line.before(twin);
    }
  }
}

function byId(id) {
  return document.getElementById(id);
}
