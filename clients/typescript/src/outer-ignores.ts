// The .gitignore rules that a folder inherits, rewritten for it as the top. Without them, a patch
// for one package of a monorepo would have the build output that the repository's top ignores.

import { lstat, readFile } from "node:fs/promises";
import { join } from "node:path";
import ignore from "ignore";

/** `prefix` is the folder's path in its repository. From the top down, as later rules win. */
export async function outerIgnores(folder: string, prefix: string): Promise<string> {
  const names = prefix.split("/").slice(0, -1);
  const rules: string[] = [];
  for (let level = 0; level < names.length; level++) {
    const below = names.slice(level);
    const path = join(folder, ...below.map(() => ".."), ".gitignore");
    if (!(await lstat(path).catch(() => undefined))?.isFile()) continue;
    for (const line of (await readFile(path, "utf8")).replace(/^\ufeff/, "").split(/\r?\n/)) {
      if (!line.trim() || line.startsWith("#")) continue;
      const sign = line.startsWith("!") ? "!" : "";
      const pattern = line.slice(sign.length).replace(/(?<!\\) +$/, "");
      rules.push(...rebased(pattern, below).map((each) => `${sign}${each}\n`));
    }
  }
  return rules.join("");
}

function rebased(pattern: string, below: string[]): string[] {
  const body = pattern.replace(/\/$/, "");
  if (!body.includes("/")) return [pattern]; // It holds at any depth.
  let rests = [body.replace(/^\//, "")];
  for (const name of below) rests = [...new Set(rests.flatMap((rest) => after(rest, name)))];
  return rests.filter(Boolean).map((rest) => `/${rest}${pattern.slice(body.length)}`);
}

/** What may be left of a pattern once it has matched one folder's name. */
function after(pattern: string, name: string): string[] {
  const [first, ...others] = pattern.split("/");
  const rest = others.join("/");
  if (first === "**") return [pattern, ...after(rest, name)];
  return first && ignore({ ignorecase: false }).add(`/${first}`).ignores(name) ? [rest] : [];
}
