// The form that starts a task: its choice of workspace, and the upload that comes before it is sent.

import { request } from "../client.js";
import { submit, whileBusy } from "../forms.js";
import { keepDraft } from "./draft.js";
import { sortFolder } from "./folder.js";
import { element } from "./slots.js";
import { tar } from "./tar.js";

const LISTED_PATHS = 2000;

export default async function (main, signal) {
  const form = main.querySelector(".new-task");
  const part = (selector) => form.querySelector(selector);
  let folder; // a promise of the chosen folder's files, sorted

  async function membersOfFolder() {
    const { sent, untracked } = await folder;
    return part(".untracked input").checked ? [...sent, ...untracked] : sent;
  }

  async function showFolder() {
    const [shown, selection] = [folder, part(".selection")];
    selection.hidden = false;
    selection.ariaBusy = "true";
    const [{ untracked, leftOut, isRepository }, members] = await Promise.all([
      folder,
      membersOfFolder(),
    ]);
    if (shown !== folder) return;
    selection.ariaBusy = null;
    list(part(".sent"), `${counted(members, "file")} will be sent, ${sizeOf(members)}`, members);
    list(part(".left-out"), `${counted(leftOut, "path")} left out`, leftOut);
    list(part(".not-tracked"), `${counted(untracked, "file")} that git does not track`, untracked);
    part(".untracked").hidden = !untracked.length;
    part(".no-repository").hidden = isRepository;
  }

  async function archive() {
    if (form.source.value === "archive") return part("[data-source=archive] input").files[0];
    const members = await membersOfFolder();
    if (!members.length) throw new Error("None of this folder's files would be sent.");
    const most = Number(form.dataset.maxFolderBytes);
    if (bytesIn(members) > most) {
      const advice = "Choose the project's own folder, or list the large files in its .gitignore.";
      throw new Error(`The folder has over ${most / 2 ** 20} MiB of files. ${advice}`);
    }
    return tar(members);
  }

  async function upload() {
    const body = await archive();
    part(".uploading").append(element("span", "spinner"), ` Uploading ${sizeOf([{ file: body }])}…`);
    // What is sent must still be what is chosen when the upload ends.
    part(".workspace").inert = true;
    try {
      const reply = await request(form.dataset.uploads, { method: "POST", body, signal });
      form.artifact_id.value = (await reply.json()).artifactId;
    } catch (error) {
      if (error.status === 0) error.message += " If a file has changed since you chose it, choose again.";
      throw error;
    } finally {
      part(".uploading").replaceChildren();
      part(".workspace").inert = false;
    }
  }

  function showSource() {
    for (const source of form.querySelectorAll("[data-source]")) {
      source.hidden = source.disabled = source.dataset.source !== form.source.value;
    }
  }

  keepDraft(form);
  showSource();

  part(".workspace").addEventListener("change", ({ target }) => {
    form.artifact_id.value = "";
    part(".form-error").textContent = "";
    showSource();
    if (target.webkitdirectory) {
      part(".untracked input").checked = false;
      folder = sortFolder([...target.files], form.dataset.leftOut);
    }
    if (!target.closest("[data-source=folder]")) return;
    showFolder().catch((error) => {
      part(".selection").hidden = true;
      part(".form-error").textContent = error.message;
    });
  });

  form.addEventListener("submit", async (event) => {
    // The upload is kept, so that sending the form again is the very same request.
    if (!["folder", "archive"].includes(form.source.value) || form.artifact_id.value) return;
    event.preventDefault();
    await whileBusy(form, upload);
    if (form.artifact_id.value && !signal.aborted) await submit(form);
  });

  // The form works without suggestions, and the task reports a provider that is away.
  const reply = await request(form.dataset.models, { signal }).catch(() => undefined);
  if (!reply) return;
  const { primary, names } = await reply.json();
  form.model.placeholder = primary;
  part("#models").append(...names.map((name) => new Option("", name)));
}

function list(details, title, entries) {
  details.hidden = !entries.length && !details.matches(".sent");
  details.querySelector("summary").textContent = title;
  const items = entries.slice(0, LISTED_PATHS).map(({ path, why = "" }) => {
    return element("li", "", element("code", "", spelled(path)), " ", element("small", "muted", why));
  });
  const more = entries.length - items.length;
  if (more) items.push(element("li", "muted", `and ${more.toLocaleString("en")} more`));
  details.querySelector("ul").replaceChildren(...items);
}

/** Shows the characters that could hide or reorder a name. */
function spelled(path) {
  return path.replace(/[\p{Cc}\p{Cf}]/gu, (mark) => `\\u{${mark.codePointAt(0).toString(16)}}`);
}

function counted({ length }, noun) {
  return `${length.toLocaleString("en")} ${noun}${length === 1 ? "" : "s"}`;
}

function bytesIn(members) {
  return members.reduce((sum, { file }) => sum + file.size, 0);
}

function sizeOf(members) {
  const kibibytes = bytesIn(members) / 1024;
  return kibibytes < 1024 ? `${Math.ceil(kibibytes)} KiB` : `${(kibibytes / 1024).toFixed(1)} MiB`;
}
