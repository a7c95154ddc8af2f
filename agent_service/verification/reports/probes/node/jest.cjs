// Records each test file's result as jest adds it up. `--reporters` would drop the project's own.
"use strict";

const { whenLoaded, replaceExport } = require("./loading.cjs");
const { Record, isOn, turnOff } = require("./record.cjs");

const RUNS_NO_TESTS = ["listTests", "showConfig", "clearCache", "collectTests"];
const OUTCOMES = { passed: "passed", failed: "failed" };

let record = null;

function attach() {
  whenLoaded(/\/@jest\/core\/build\/(index|jest)\.js$/, (module) =>
    replaceExport(module, "runCLI", aroundRun),
  );
  whenLoaded(/\/@jest\/test-result\/build\/index\.js$/, (module) =>
    replaceExport(module, "addResult", (add) => (all, result) => {
      if (record) note(result);
      return add(all, result);
    }),
  );
}

const aroundRun = (run) => (argv, ...rest) => {
  if (!isOn() || RUNS_NO_TESTS.some((name) => argv[name])) return run(argv, ...rest);
  record = Record.start("jest");
  const turnOn = turnOff();
  const running = run(argv, ...rest);
  running
    .then(
      ({ results }) => record.end(results.wasInterrupted),
      () => record.abort(),
    )
    .then(() => {
      record = null;
      turnOn();
    });
  return running;
};

function note({ testFilePath: file, testResults: tests, testExecError }) {
  // A file whose tests ran, and whose afterAll then failed, has both.
  if (testExecError) record.test("errors", file, tests.length ? ["(outside its tests)"] : []);
  for (const { status, ancestorTitles, title, failing } of tests) {
    const outcome = failing && status === "passed" ? null : OUTCOMES[status];
    record.test(outcome || "skipped", file, [...ancestorTitles, title]);
  }
}

module.exports = { attach };
