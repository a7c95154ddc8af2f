// Loaded through NODE_OPTIONS by every Node process of a check. It attaches the runners' probes.
"use strict";

if (require("./record.cjs").isOn() && require("worker_threads").isMainThread) {
  require("./node_test.cjs").attach();
}
