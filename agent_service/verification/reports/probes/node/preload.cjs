// Loaded through NODE_OPTIONS by every Node process of a check. It attaches the runners' probes.
"use strict";

if (require("./record.cjs").isOn() && require("worker_threads").isMainThread) {
  for (const runner of ["node_test", "jest", "mocha", "vitest"]) require(`./${runner}.cjs`).attach();
}
