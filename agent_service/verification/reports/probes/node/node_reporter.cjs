// A reporter for `node --test`, which prints nothing.
"use strict";

const path = require("path");
const { fileURLToPath } = require("url");
const { record } = require("./node_test.cjs");

module.exports = async function* report(events) { // eslint-disable-line require-yield
  const titles = [];
  for await (const { type, data } of events) {
    if (type === "test:start") titles.splice(data.nesting, Infinity, data.name);
    if (type === "test:pass" || type === "test:fail") {
      note(type === "test:pass", data, [...titles.slice(0, data.nesting), data.name]);
    }
    // Under --test-force-exit the process may end before the stream does.
    if (type === "test:diagnostic" && !data.file && /^duration_ms /.test(data.message)) {
      record.end(false);
    }
  }
};

function note(passed, { name, nesting, file, skip, todo, details = {} }, titles) {
  if (file && file.startsWith("file:")) file = fileURLToPath(file); // an ES module, before Node 22
  const isSkipped = (skip !== undefined && skip !== false) || (todo !== undefined && todo !== false);
  if (nesting === 0 && (!file || path.resolve(name) === file)) {
    // The file itself is reported if it crashed, or if it declared no test.
    if (!passed) record.test("errors", path.resolve(name), []);
  } else if (details.type !== "suite") {
    record.test(isSkipped ? "skipped" : passed ? "passed" : "failed", file, titles);
  } else if (!passed && !isSkipped && (details.error || {}).failureType !== "subtestsFailed") {
    record.test("errors", file, titles);
  }
}
