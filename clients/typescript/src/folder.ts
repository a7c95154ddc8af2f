// A local folder as a tar archive of the files that git would track or add there.

import { execFile } from "node:child_process";
import { createHash } from "node:crypto";
import type { Stats } from "node:fs";
import { lstat, mkdtemp, readFile, readlink, realpath, rm, stat } from "node:fs/promises";
import { devNull, tmpdir } from "node:os";
import { basename, dirname, join } from "node:path";
import { promisify } from "node:util";
import { pack, type Pack } from "tar-stream";
import { withSource, type Source } from "./content.js";
import { hasReason, messageOf, misconfigured, WorkcellError } from "./errors.js";
import { outerIgnores } from "./outer-ignores.js";

const MAX_FOLDER_BYTES = 1024 ** 3;
const MAX_LISTING_BYTES = 256 * 1024 ** 2;
const GIT_TIMEOUT_MS = 300_000;

// Left out unless git tracks them, even where no rule ignores them.
const LEFT_OUT = /(^|\/)((__pycache__|\.venv)\/|\.env(\/|$|\.(?!(example|sample|template)$)))/;
// Nothing that the folder's repository names is run, and nothing is fetched.
const INERT = ["-c", "core.fsmonitor=", "-c", `core.hooksPath=${devNull}`];
const OFFLINE = { LC_ALL: "C", GIT_NO_LAZY_FETCH: "1", GIT_ALLOW_PROTOCOL: "" };
// A sandbox's snapshots read it once, before any command has run.
const OUTER_IGNORE = ".git/info/outer-ignore";

/** For a task, whose patch must leave out what the repository around the folder ignores. */
export function withWorkspace<T>(
  folder: string,
  use: (archive: Source, digest: string) => Promise<T>,
): Promise<T> {
  return withFolder(folder, use, { withOuterIgnores: true });
}

/** `digest` is of the files' names, modes and contents. */
export async function withFolder<T>(
  folder: string,
  use: (archive: Source, digest: string) => Promise<T>,
  { withOuterIgnores = false } = {},
): Promise<T> {
  if (!(await stat(folder).catch(() => undefined))?.isDirectory()) {
    const message = `${folder} is not a folder. Check its path.`;
    throw new WorkcellError("INVALID_ARGUMENT", "BAD_FOLDER", message);
  }
  const top = await realpath(folder);
  const files = await filesIn(top).catch((error: unknown) => Promise.reject(unreadable(error)));
  if ([...files.values()].reduce((sum, { size }) => sum + size, 0) > MAX_FOLDER_BYTES) {
    const message =
      `${folder} has over ${MAX_FOLDER_BYTES / 1024 ** 2} MiB of files. Choose the project's ` +
      "own folder, or list the large files in its .gitignore.";
    throw new WorkcellError("INVALID_ARGUMENT", "FOLDER_TOO_LARGE", message);
  }
  const rules = withOuterIgnores
    ? await inheritedRules(top).catch((error: unknown) => Promise.reject(unreadable(error)))
    : "";
  let digest = "";
  async function* pieces() {
    const archive = pack();
    const filled = fill(archive, top, files, rules);
    filled.catch((error: unknown) => archive.destroy(unreadable(error)));
    yield* archive as AsyncIterable<Buffer>;
    digest = await filled;
  }
  return withSource(pieces(), (source) => use(source, digest));
}

async function fill(
  archive: Pack,
  top: string,
  files: Map<string, Stats>,
  rules: string,
): Promise<string> {
  const hash = createHash("sha256");
  // This member tells the service not to unwrap a lone top folder.
  archive.entry({ name: ".", type: "directory" });
  if (rules) archive.entry({ name: OUTER_IGNORE }, rules);
  for (const name of [...files.keys()].sort()) {
    const [status, path] = [files.get(name)!, join(top, name)];
    const linkname = status.isSymbolicLink() ? await readlink(path) : "";
    const content = linkname ? Buffer.alloc(0) : await readFile(path);
    const mode = status.mode & 0o100 ? 0o755 : 0o644;
    hash.update(JSON.stringify([name, mode, linkname, content.length])).update(content);
    const header = { name, mode, mtime: status.mtime };
    await new Promise<void>((resolve, reject) => {
      const done = (error?: Error | null) => (error ? reject(error) : resolve());
      if (linkname) archive.entry({ ...header, type: "symlink", linkname }, done);
      else archive.entry(header, content, done);
    });
  }
  archive.finalize();
  return hash.digest("hex");
}

async function filesIn(folder: string): Promise<Map<string, Stats>> {
  const files = new Map<string, Stats>();
  // Git's index may list files under a folder that has since become a link to somewhere else.
  const isReal = new Map<string, boolean>();
  for (const name of await namesIn(folder)) {
    const path = join(folder, name);
    const parent = dirname(path);
    if (!isReal.has(parent)) isReal.set(parent, (await ifPresent(realpath(parent))) === parent);
    const status = isReal.get(parent) && (await ifPresent(lstat(path)));
    if (!status) continue;
    if (status.isFile() || status.isSymbolicLink()) {
      files.set(name, status);
    } else if (await ifPresent(stat(join(path, ".git")))) {
      // A submodule, or a repository inside this one.
      for (const [inner, found] of await filesIn(path)) files.set(`${name}/${inner}`, found);
    }
  }
  return files;
}

async function namesIn(folder: string): Promise<Set<string>> {
  const listed = async (...options: string[]) =>
    (await git(folder, ...options))
      .split("\0")
      .map((name) => name.replace(/\/$/, ""))
      .filter((name) => name && name !== "." && !name.split("/").includes(".."));
  const addable = async (...repository: string[]) => {
    const names = await listed(...repository, "ls-files", "-z", "--others", "--exclude-standard");
    return names.filter((name) => !LEFT_OUT.test(name));
  };

  if ((await repositoryPrefix(folder)) !== undefined) {
    const names = [...(await listed("ls-files", "-z", "--cached")), ...(await addable())];
    if (names.length || !(await isIgnored(folder))) return new Set(names);
  }
  const blank = await mkdtemp(join(tmpdir(), "workcell-git-"));
  try {
    await git(blank, "init", "--quiet", "--bare", "--template=");
    return new Set(await addable(`--git-dir=${blank}`, "--work-tree=."));
  } finally {
    await rm(blank, { recursive: true, force: true });
  }
}

async function inheritedRules(folder: string): Promise<string> {
  const prefix = await repositoryPrefix(folder);
  return prefix && !(await isIgnored(folder)) ? outerIgnores(folder, prefix) : "";
}

/** The folder's path in its repository, if it is in one. */
async function repositoryPrefix(folder: string): Promise<string | undefined> {
  try {
    return (await git(folder, "rev-parse", "--show-prefix")).replace(/\n$/, "");
  } catch (error) {
    // Any other failure must stop us: that repository's ignore rules may be guarding secrets.
    if (messageOf(error).includes("not a git repository")) return undefined;
    throw error;
  }
}

/** A project that lies in an ignored folder of some repository is no part of that repository. */
async function isIgnored(folder: string): Promise<boolean> {
  try {
    await git(folder, "check-ignore", "--quiet", `../${basename(folder)}`);
    return true;
  } catch (error) {
    if (hasReason(error, "GIT_FAILED")) return false;
    throw error;
  }
}

async function git(folder: string, ...words: string[]): Promise<string> {
  // Inside a hook, GIT_DIR and its like name another repository.
  const kept = Object.entries(process.env).filter(
    ([name]) => !/^GIT_(?!CONFIG|CEILING)/.test(name),
  );
  const { stdout } = await promisify(execFile)("git", ["-C", folder, ...INERT, ...words], {
    env: { ...Object.fromEntries(kept), ...OFFLINE },
    encoding: "buffer",
    maxBuffer: MAX_LISTING_BYTES,
    timeout: GIT_TIMEOUT_MS,
  }).catch((error: NodeJS.ErrnoException & { stderr?: Buffer }) => {
    if (error.code === "ENOENT") throw misconfigured("Working on a folder needs git. Install it.");
    const said = error.stderr?.toString().trim().replace(/\s+/g, " ") || error.message;
    throw new WorkcellError(
      "FAILED_PRECONDITION",
      "GIT_FAILED",
      `git failed in ${folder}: ${said}`,
    );
  });
  const text = stdout.toString();
  if (Buffer.from(text).equals(stdout)) return text;
  const name = text.split("\0").find((each) => each.includes("\ufffd"));
  throw new Error(`the name ${JSON.stringify(name)} is not UTF-8`);
}

function ifPresent<T>(lookUp: Promise<T>): Promise<T | undefined> {
  return lookUp.catch((error: NodeJS.ErrnoException) => {
    if (error.code === "ENOENT" || error.code === "ENOTDIR") return undefined;
    throw error;
  });
}

function unreadable(error: unknown): WorkcellError {
  if (error instanceof WorkcellError) return error;
  const message = `Can't read the folder: ${messageOf(error)}. Fix that, or have git ignore it.`;
  return new WorkcellError("FAILED_PRECONDITION", "UNREADABLE_FILE", message);
}
