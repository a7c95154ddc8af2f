// A module loader for vitest.cjs. Its line goes last, so no line's number changes.
"use strict";

const HAND_OVER = `\n;process[Symbol.for("workcell.vitest")]?.(Vitest);\n`;

function amend(url, loaded) {
  if (!url.includes("/vitest/dist/") || !loaded.source) return loaded;
  const source = Buffer.from(loaded.source).toString();
  const declares = /^(class Vitest|var Vitest = class) /m.test(source);
  return declares ? { ...loaded, source: source + HAND_OVER } : loaded;
}

exports.amend = amend;
exports.load = async (url, context, next) => amend(url, await next(url, context));
