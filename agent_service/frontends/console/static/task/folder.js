// Decides which of a chosen folder's files are uploaded, as the command line does. It all happens
// in the browser, so not even the names of the others leave it.

import { readIndex } from "./git-index.js";
import { IgnoreRules } from "./gitignore.js";

const SYMLINK = 0o120000;
const EXECUTABLE = 0o100755;

/** Sorts the files into `sent`, `untracked` and `leftOut`. The last has paths with their reasons.
 *
 * A browser can't read the user's global ignore rules, and takes a symbolic link for its target.
 * So in a repository, only the files that git tracks are sure to be safe. */
export async function sortFolder(chosen, alwaysLeftOut) {
  const files = new Map(chosen.map((file) => [file.webkitRelativePath.replace(/^[^/]*\//, ""), file]));
  const sorted = { sent: [], untracked: [], leftOut: [], isRepository: false };
  const secrets = new IgnoreRules(alwaysLeftOut);

  async function visit(folder, tree, outer) {
    const repository = (await repositoryAt(folder, files)) ?? outer.repository;
    const isTop = repository !== outer.repository;
    sorted.isRepository ||= isTop && !folder;
    const own = await rulesIn(files.get(`${folder}.gitignore`), folder, repository);
    const rules = [...own, ...(isTop ? repository.excludes : outer.rules)];
    for (const [name, entry] of [...tree].sort(([a], [b]) => (a < b ? -1 : 1))) {
      const [path, isFolder] = [folder + name, entry instanceof Map];
      const mode = repository?.modes.get(path);
      const verdicts = rules.map(({ top, list }) => list.ignores(path.slice(top.length), isFolder));
      let reason = isTop ? "" : outer.reason;
      if (verdicts.find((ignores) => ignores !== undefined)) reason ||= "ignored by git";
      if (secrets.ignores(name, isFolder)) reason ||= "a secret or a cache";

      const leaveOut = (why) => sorted.leftOut.push({ path: path + (isFolder ? "/" : ""), why });
      if (name.toLowerCase() === ".git") leaveOut("git's own files");
      else if (mode === SYMLINK) leaveOut("a symbolic link");
      else if (reason && !mode && !repository?.folders.has(path)) leaveOut(reason);
      else if (isFolder) await visit(`${path}/`, entry, { repository, rules, reason });
      else {
        // A browser is not told a file's permissions.
        const isExecutable = mode ? mode === EXECUTABLE : (await entry.slice(0, 2).text()) === "#!";
        const isUnsure = !mode && repository;
        sorted[isUnsure ? "untracked" : "sent"].push({ path, file: entry, isExecutable });
      }
    }
  }

  await visit("", treeOf(files), { rules: [], reason: "" });
  return sorted;
}

function treeOf(files) {
  const root = new Map();
  for (const [path, file] of files) {
    const names = path.split("/");
    let tree = root;
    for (const name of names.slice(0, -1)) tree = tree.get(name) ?? tree.set(name, new Map()).get(name);
    tree.set(names.at(-1), file);
  }
  return root;
}

async function rulesIn(file, top, repository) {
  return file ? [{ top, list: new IgnoreRules(await file.text(), repository) }] : [];
}

/** The repository or submodule whose top is this folder, if its own files are among those chosen. */
async function repositoryAt(folder, files) {
  const pointer = /^gitdir: (\.\.?\/.*)/.exec((await files.get(`${folder}.git`)?.text()) ?? "");
  const home = pointer ? `${normalise(folder + pointer[1].trim())}/` : `${folder}.git/`;
  if (!files.has(`${home}HEAD`)) return undefined;
  const config = (await files.get(`${home}config`)?.text()) ?? "";
  const ignoreCase = /^\s*ignorecase\s*=\s*true/im.test(config);
  const hashBytes = /^\s*objectformat\s*=\s*sha256/im.test(config) ? 32 : 20;
  const index = await files.get(`${home}index`)?.arrayBuffer();
  const [modes, folders] = [new Map(), new Set()];
  try {
    for (const [path, mode] of index ? readIndex(index, hashBytes) : []) {
      modes.set(folder + path, mode);
      for (const slash of path.matchAll(/\//g)) folders.add(folder + path.slice(0, slash.index));
    }
  } catch (error) {
    const advice = "Upload an archive from `git archive`, or use the command line.";
    throw new Error(`Can't read ${home}index, since ${error.message}. ${advice}`, { cause: error });
  }
  const excludes = await rulesIn(files.get(`${home}info/exclude`), folder, { ignoreCase });
  return { modes, folders, excludes, ignoreCase };
}

function normalise(path) {
  const names = [];
  for (const name of path.split("/")) {
    if (name === ".." && names.length && names.at(-1) !== "..") names.pop();
    else if (name && name !== ".") names.push(name);
  }
  return names.join("/");
}
