// Tells a probe that a CommonJS module has loaded. Wrapping `require` would add a frame to every
// stack trace, so this watches the modules' cache instead.
"use strict";

const { _cache: cache } = require("module");

const watchers = [];

function set(_, file, module) {
  const plain = { configurable: true, enumerable: true, writable: true };
  Object.defineProperty(cache, file, { ...plain, value: module });
  const watcher = watchers.find(([pattern]) => pattern.test(String(file)));
  if (watcher && module && module.loaded === false) {
    Object.defineProperty(module, "loaded", {
      configurable: true,
      get: () => false,
      set(value) {
        Object.defineProperty(module, "loaded", { ...plain, value });
        watcher[1](module);
      },
    });
  }
  return true;
}

Object.setPrototypeOf(cache, new Proxy(Object.create(null), { set }));

function whenLoaded(pattern, action) {
  watchers.push([pattern, action]);
}

// Compiled exports are getters that can't be redefined, so the module gets a copy.
function replaceExport(module, name, wrap) {
  const original = module.exports[name];
  if (typeof original !== "function") return;
  module.exports = Object.create(Object.prototype, {
    ...Object.getOwnPropertyDescriptors(module.exports),
    [name]: { enumerable: true, value: wrap(original) },
  });
}

module.exports = { whenLoaded, replaceExport };
