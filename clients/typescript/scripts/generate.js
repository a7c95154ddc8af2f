// Writes src/gen from the protos. It is never committed, so it can't be out of date.

import { execFileSync } from "node:child_process";
import { readdirSync, rmSync, writeFileSync } from "node:fs";

rmSync("dist", { recursive: true, force: true });
execFileSync("buf", ["generate"], { stdio: "inherit" });

const descriptors = execFileSync("buf", [
  ...["build", "../../protos", "--output", "-"],
  ...["--as-file-descriptor-set", "--exclude-source-info"],
]);
writeFileSync(
  "src/gen/descriptors.ts",
  `export const descriptors: string = "${descriptors.toString("base64")}";\n`,
);

// One namespace a service, so that callers need not know which file defines a message.
for (const service of ["agent", "sandbox"]) {
  const folder = `workcell/${service}/v1`;
  const modules = readdirSync(`src/gen/${folder}`).map((name) => name.replace(/\.ts$/, ".js"));
  const lines = modules.map((name) => `export * from "./${folder}/${name}";\n`);
  writeFileSync(`src/gen/${service}.ts`, lines.join(""));
}
