// The rules of .gitignore files, as gitignore(5) gives them. Git compares bytes, and so does this.

const CLASSES = {
  alnum: "0-9A-Za-z",
  alpha: "A-Za-z",
  blank: " \\t",
  cntrl: "\\0-\\x1f\\x7f",
  digit: "0-9",
  graph: "!-~",
  lower: "a-z",
  print: " -~",
  punct: "!-/:-@\\[-`{-~",
  space: " \\t\\n\\r",
  upper: "A-Z",
  xdigit: "0-9A-Fa-f",
};
// A `**` between slashes, other stars, a bracket expression, or one character.
const TOKEN =
  /((?<=^|\/)\*{2,}(?:\/|$))|\*+|\[(?:[!^]|(?![!^]))(?:\]|(?!\]))(?:\[:\w*:\]|\\.|[^\]\\])*\]|\\.|./gs;
const BRACKET_ITEM = /\[:(\w*):\]|(\\.|.)(?:-(\\.|.))?/gs;
const NOTHING = "(?!)";

export class IgnoreRules {
  #rules;

  constructor(text, { ignoreCase = false } = {}) {
    const lines = bytesOf(text.replace(/^\uFEFF/, "")).split(/\r?\n|\r$/);
    this.#rules = lines.flatMap((line) => parse(line, ignoreCase ? "si" : "s"));
  }

  /** Of a path below the rules' own folder: true, false, or undefined if no rule speaks of it. */
  ignores(path, isFolder) {
    const bytes = bytesOf(path);
    const applies = (rule) => (isFolder || !rule.foldersOnly) && rule.pattern.test(bytes);
    return this.#rules.findLast(applies)?.ignores;
  }
}

function parse(line, flags) {
  let glob = /^(?:\\.?|[^\\ ]| +(?=[^ ]))*/s.exec(line)[0]; // without its trailing spaces
  if (!glob || glob.startsWith("#")) return [];
  const [ignores, foldersOnly] = [!glob.startsWith("!"), glob.endsWith("/")];
  glob = glob.slice(ignores ? 0 : 1, foldersOnly ? -1 : undefined);
  const start = glob.includes("/") ? "^" : "(?:^|/)";
  const translated = glob.replace(/^\//, "").replace(TOKEN, translate);
  return [{ ignores, foldersOnly, pattern: new RegExp(`${start}${translated}$`, flags) }];
}

function translate(token, crossesFolders) {
  if (crossesFolders) return token.endsWith("/") ? "(?:.*/)?" : ".*";
  if (token.startsWith("*")) return "[^/]*";
  if (token === "?") return "[^/]";
  if (token === "[" || token === "\\") return NOTHING; // it is unfinished
  return token.startsWith("[") ? bracket(token.slice(1, -1)) : literal(token);
}

function bracket(inside) {
  const isNegated = /^[!^]/.test(inside);
  let set = "";
  for (const [, name, from, to] of inside.slice(isNegated ? 1 : 0).matchAll(BRACKET_ITEM)) {
    if (from === undefined && !Object.hasOwn(CLASSES, name)) return NOTHING;
    if (from === undefined) set += CLASSES[name];
    else set += literal(from) + (to && to.at(-1) >= from.at(-1) ? `-${literal(to)}` : "");
  }
  return `(?!/)[${isNegated ? "^" : ""}${set}]`;
}

/** Of one character, which may follow a backslash. */
function literal(token) {
  return `\\x${token.at(-1).charCodeAt(0).toString(16).padStart(2, "0")}`;
}

function bytesOf(text) {
  return Array.from(new TextEncoder().encode(text), (byte) => String.fromCharCode(byte)).join("");
}
