// Hears what vitest tells its reporters. `--reporter` would drop the project's own.
"use strict";

const Module = require("module");
const { pathToFileURL } = require("url");
const { Record, isOn, turnOff } = require("./record.cjs");

const BEGINS = ["onPathsCollected", "onTestRunStart"];
const ENDS = ["onFinished", "onTestRunEnd"];
const OUTCOMES = { pass: "passed", fail: "failed" };

// vitest is an ES module that doesn't export its class, so a loader adds a line that hands it over.
function attach() {
  if (!/\/vitest(\.mjs|\/dist\/cli\.js)?$/.test(process.argv[1] || "")) return;
  if (["bench", "list"].includes(process.argv[2])) return;
  process[Symbol.for("workcell.vitest")] = listen;
  if (Module.registerHooks) {
    const { amend } = require("./vitest_loader.cjs");
    Module.registerHooks({ load: (url, context, next) => amend(url, next(url, context)) });
  } else if (Module.register) {
    Module.register(pathToFileURL(`${__dirname}/vitest_loader.cjs`));
  }
}

function listen({ prototype }) {
  const { report } = prototype;
  let record = null;
  let hasBegun = false;
  prototype.report = function (event, ...details) {
    if (event === "onInit" && isOn()) {
      record = Record.start("vitest");
      turnOff();
      // Where it finds no test file, version 1 just exits.
      process.prependListener("exit", () => hasBegun || record.end(false));
    }
    hasBegun = hasBegun || BEGINS.includes(event);
    if (record && !record.hasEnded && ENDS.includes(event)) {
      for (const file of this.state.getFiles()) note(record, file.filepath, file, []);
      if (this.state.getUnhandledErrors().length) record.test("errors", "", ["unhandled error"]);
      record.end(record.hasFailures && Boolean(this.isCancelling || this.config.bail));
    }
    return report.call(this, event, ...details);
  };
}

function note(record, file, { tasks, result = {}, fails }, titles) {
  if (!tasks) {
    const outcome = fails && result.state === "pass" ? null : OUTCOMES[result.state];
    return record.test(outcome || "skipped", file, titles);
  }
  if (result.errors && result.errors.length) record.test("errors", file, titles);
  for (const task of tasks) note(record, file, task, [...titles, task.name]);
}

module.exports = { attach };
