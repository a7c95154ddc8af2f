// The probe of `node --test`, which has three parts: the command, the runner and each test file.
"use strict";

const fs = require("fs");
const { Record, turnOff } = require("./record.cjs");

// Names the record, for the runner and for the processes of its test files.
const RECORD = "WORKCELL_NODE_RECORD";
// Where a plain script's own means of ending are, as opposed to the code that it tests.
const HARNESS = /\/(node_modules|tests?)\//;
const STACK_FRAMES = 50;
const LISTENERS_OF_A_REPORTER = 5;
const [MAJOR, MINOR] = process.versions.node.split(".").map(Number);
const HAS_REPORTERS = MAJOR >= 20 || (MAJOR === 18 && MINOR >= 17);

const record = new Record(process.env[RECORD]);

function attach() {
  if (!record.file) {
    if (process.execArgv.includes("--test") && HAS_REPORTERS) restartWithReporter();
  } else if (process.env.NODE_TEST_CONTEXT) {
    leaveEnvironment();
    watchTestFile();
  } else if (/test-isolation[= ]none/.test(options().join(" "))) {
    leaveEnvironment(); // The tests run in the runner's own process.
  } else {
    // Or Node would warn of a leak, for the listeners of one more reporter.
    require("events").defaultMaxListeners += LISTENERS_OF_A_REPORTER;
  }
}

const options = () => [...(process.env.NODE_OPTIONS || "").split(/\s+/), ...process.execArgv];
const usesNodeTest = () => process.moduleLoadList.includes("NativeModule test");

function leaveEnvironment() {
  delete process.env[RECORD];
  turnOff();
}

// Node wants a destination for each reporter once there are two, so the options that add ours
// depend on the project's own. By now Node has read its options, and has to start again.
function restartWithReporter() {
  const count = (name) => options().filter((option) => option.split("=")[0] === name).length;
  const [reporters, destinations] = [count("--test-reporter"), count("--test-reporter-destination")];
  const added = [];
  if (reporters === 0 && destinations === 0) {
    const usual = MAJOR >= 23 || require("tty").isatty(1) ? "spec" : "tap";
    added.push(`--test-reporter=${usual}`, "--test-reporter-destination=stdout");
  } else if (reporters === 1 && destinations === 0) {
    added.push("--test-reporter-destination=stdout");
  } else if (reporters !== destinations) {
    return; // Node refuses this, in its own words.
  }
  added.push(`--test-reporter=${__dirname}/node_reporter.cjs`, "--test-reporter-destination=stdout");

  const started = Record.start("node --test");
  const own = process.execArgv.filter((option) => option !== "--");
  const ran = require("child_process").spawnSync(
    process.execPath,
    [...own, ...added, ...process.argv.slice(1)],
    { stdio: "inherit", argv0: process.argv0, env: { ...process.env, [RECORD]: started.file } },
  );
  if (ran.error) return started.discard();
  started.hasEnded = true; // That is for the reporter to write.
  if (ran.signal) process.kill(process.pid, ran.signal);
  process.exit(ran.status);
}

// The runner shows a file that exits with 0 halfway as one test that passed.
function watchTestFile() {
  const file = process.argv[1];
  const real = fs.existsSync(file) ? fs.realpathSync(file) : file;
  record.write("enter", file);
  process.on("exit", (code) => {
    if (!code && exitsEarly(real)) return;
    record.write("leave", file);
    if (!code && !usesNodeTest()) record.test("passed", file, []); // A plain script is one test.
  });
}

function exitsEarly(file) {
  const frames = callers();
  const exit = frames.findIndex((frame) => frame.name === "exit" && frame.file.startsWith("node:"));
  const caller = exit < 0 ? null : frames[exit + 1];
  if (!caller || caller.file.startsWith("node:")) return false; // As with --test-force-exit.

  // A plain script may exit when it is done, and so may a test file's last hook.
  const isLoading = frames.some((frame) => frame.file.startsWith("node:internal/modules/"));
  if (caller.file === file) return usesNodeTest() && isLoading;
  return usesNodeTest() || !HARNESS.test(caller.file);
}

function callers() {
  const { prepareStackTrace, stackTraceLimit } = Error;
  Object.assign(Error, { prepareStackTrace: (_, sites) => sites, stackTraceLimit: STACK_FRAMES });
  const sites = new Error().stack;
  Object.assign(Error, { prepareStackTrace, stackTraceLimit });
  return Array.from(Array.isArray(sites) ? sites : [], (site) => {
    const file = site.getFileName() || "";
    const path = file.startsWith("file:") ? require("url").fileURLToPath(file) : file;
    return { name: site.getFunctionName(), file: path };
  });
}

module.exports = { attach, record };
