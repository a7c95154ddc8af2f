// Listens to mocha's runner, as a reporter does. mocha takes only one reporter of its own.
"use strict";

const path = require("path");
const { whenLoaded, replaceExport } = require("./loading.cjs");
const { Record, isOn, turnOff } = require("./record.cjs");

// The command's record, which starts before the project's code loads, since that may exit.
let waiting = null;

function attach() {
  whenLoaded(/\/mocha\/lib\/cli\/run-helpers\.c?js$/, (module) =>
    replaceExport(module, "handleRequires", (load) => (...options) => {
      if (isOn()) waiting = start();
      return load(...options);
    }),
  );
  whenLoaded(/\/mocha\/lib\/mocha\.c?js$/, ({ exports: { prototype } }) => {
    const run = prototype && prototype.run;
    if (!run) return;
    prototype.run = function (...options) {
      const started = waiting || (isOn() && start());
      waiting = null;
      const runner = run.apply(this, options);
      if (started && this.options.dryRun) started.record.discard();
      if (started) listen(runner, this.options, started);
      return runner;
    };
  });
}

const start = () => ({ record: Record.start("mocha"), turnOn: turnOff() });

function listen(runner, { bail }, { record, turnOn }) {
  const note = (outcome) => (test) => {
    const file = test.file || (test.parent && test.parent.file);
    // A hook's title ends with the test that it was run for, which may be any.
    const isHook = test.type === "hook";
    const titles = test.titlePath().map((t) => (isHook ? t.replace(/ for ".*/s, "") : t));
    record.test(isHook ? "errors" : outcome, file && path.resolve(file), titles);
  };
  runner.on("pass", note("passed"));
  runner.on("fail", note("failed"));
  runner.on("pending", note("skipped"));
  runner.once("end", () => {
    record.end(record.hasFailures && Boolean(bail || runner._abort));
    turnOn();
  });
}

module.exports = { attach };
