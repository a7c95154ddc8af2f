// Writes the record of one invocation of a runner, in the format that ../record.py describes.
"use strict";

// Bound now, since tests replace what is in `fs` with fakes.
const { openSync, writeSync, closeSync, unlinkSync } = require("fs");
const path = require("path");

const FOLDER = path.dirname(path.dirname(__dirname));
const SWITCH = "WORKCELL_PROBES";
const ADDED = {
  PATH: [`${FOLDER}/bin`, ":"],
  PYTHONPATH: [`${FOLDER}/probes/python`, ":"],
  NODE_OPTIONS: [`--require=${FOLDER}/probes/node/preload.cjs`, " "],
};
const ESCAPES = { "\t": "\\t", "\n": "\\n", "\0": "\\x00" };

const isOn = () => process.env[SWITCH] === FOLDER;

// Gives the tests the check's own environment, so that a runner that they start is not recorded.
// Returns the function that undoes it.
function turnOff() {
  const names = [SWITCH, ...Object.keys(ADDED)].filter((name) => name in process.env);
  const saved = Object.fromEntries(names.map((name) => [name, process.env[name]]));
  delete process.env[SWITCH];
  for (const [name, [entry, separator]] of Object.entries(ADDED)) {
    if (saved[name] === entry) delete process.env[name];
    else if (name in saved) {
      process.env[name] = saved[name].split(separator).filter((e) => e !== entry).join(separator);
    }
  }
  return () => Object.assign(process.env, saved);
}

class Record {
  constructor(file) {
    this.file = file;
    this.hasFailures = false;
    this.hasEnded = false;
  }

  static start(runner) {
    const record = new Record(`${FOLDER}/records/${Date.now()}000000-${process.pid}`);
    record.write("start", runner);
    process.on("exit", (code) => {
      if (code && !record.hasEnded) record.abort();
      record.write("exit"); // The record's time tells which JUnit files are this runner's own.
    });
    return record;
  }

  write(...fields) {
    if (!this.file) return;
    const line = fields.map((field) => String(field).replace(/[\t\n\0]/g, (c) => ESCAPES[c]));
    try {
      const descriptor = openSync(this.file, "a");
      try {
        writeSync(descriptor, `${line.join("\t")}\n`);
      } finally {
        closeSync(descriptor);
      }
    } catch (_) {
      // The report is then incomplete, and the tests go on.
    }
  }

  test(outcome, file, titles) {
    if (outcome === "failed" || outcome === "errors") this.hasFailures = true;
    this.write(outcome, file || "", titles.filter(Boolean).join(" > "), file || "");
  }

  end(stopped) {
    this.hasEnded = true;
    this.write("end", stopped ? "stopped" : "complete");
  }

  // The runner has given up: after a failure, as with --bail, or since it could not load.
  abort() {
    if (!this.hasFailures) this.test("errors", "", []);
    this.end(true);
  }

  // For an invocation that is not meant to run tests.
  discard() {
    try {
      unlinkSync(this.file);
    } catch (_) {
      // It was never written.
    }
    this.file = null;
  }
}

module.exports = { Record, isOn, turnOff };
