// tests/integration/sdk/test_typescript.py has the model's turns for each goal.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { writeFile } from "node:fs/promises";
import { test } from "node:test";
import { Client, SandboxClient, tool, type agent } from "workcell";
import { z } from "zod";
import { AGENT, all, Cable, folderWith } from "./support.js";

const client = new Client(AGENT);

test("cuts cause no gap, no repeat and no second call", async (t) => {
  const cable = await Cable.to(AGENT, t);
  const counted: number[] = [];
  const count = tool({
    name: "count",
    description: "Counts a number.",
    input: z.object({ number: z.number(), step: z.number().default(10) }),
    run({ number, step }) {
      counted.push(number * step);
      cable.cut();
      return { total: BigInt(counted.length) };
    },
  });
  cable.cutBefore = "Count to three"; // The task starts, but the client does not learn its id.
  const events: agent.Event[] = [];
  for await (const event of new Client(cable.address).stream("Count to three", {
    tools: [count],
  })) {
    if (event.sequence) events.push(event);
    cable.cut();
  }
  assert.equal(cable.cutBefore, undefined);
  assert.deepEqual(
    events.map(({ sequence }) => sequence),
    events.map((_, index) => index + 1),
  );
  assert.deepEqual(counted, [0, 10, 20]);
  const { status, trace } = events.at(-1)!.finished!.result!;
  assert.deepEqual([status, trace[2].output], ["TASK_STATUS_SUCCEEDED", '{"total":"3"}']);
});

test("watchers take over a waiting call, and answer it once", async () => {
  const asked: string[] = [];
  const lookUp = tool<{ key: string }>({
    name: "look_up",
    description: "Looks up a key.",
    input: { type: "object", properties: { key: { type: "string" } } },
    run({ key }) {
      asked.push(key);
      throw new RangeError(key);
    },
  });
  let last!: agent.Event;
  for await (last of client.stream("Look up x", { tools: [lookUp] })) if (last.inputNeeded) break;
  const watch = () =>
    all(client.watch(last.taskId, { afterSequence: last.sequence, tools: [lookUp] }));
  for (const events of [...(await Promise.all([watch(), watch()])), await watch()]) {
    assert.equal(events[0].sequence, last.sequence + 1);
    assert.match(events.at(-1)!.finished!.result!.trace[0].error, /RangeError: x/);
  }
  assert.deepEqual(asked, ["x"]);
  const { lastSequence } = await client.get(last.taskId);
  assert.deepEqual(await all(client.watch(last.taskId, { afterSequence: lastSequence })), []);
});

test("large events, patches and required results arrive whole", async () => {
  const long = "12345678\n".repeat(130_000);
  const produce = tool({ name: "produce", description: "Gives a text.", run: () => long });
  const compare = tool({
    name: "compare",
    description: "Checks the text.",
    requires: [produce],
    run: (_, { required }) => required.produce === long,
  });
  const options = { tools: [produce, compare], model: { primary: "scripted/large" } };
  const last = (await all(client.stream("Say a lot", options))).at(-1)!;
  const result = last.finished!.result!;
  assert.match(result.trace[0].error, /produce/);
  assert.equal(result.trace[2].output, "true");
  assert.ok(result.output.includes(long.trim()));
  assert.ok(`${result.patch!.diff}`.endsWith("+100000\n"));
  assert.deepEqual((await client.get(last.taskId)).result, result);
});

test("a retried job with a folder finds its first task", async () => {
  const workspace = await folderWith({ "src/a": "uploaded" });
  const labels = { job: "retried" };
  const options = {
    workspace,
    labels,
    requestId: "job-1",
    permissionMode: "PERMISSION_MODE_ASK",
  } as const;
  let last!: agent.Event;
  for await (last of client.stream("Read src/a", options)) {
    if (!last.inputNeeded) continue;
    await client.sendMessage(last.taskId, "Be brief");
    await client.answer(last.taskId, last.inputNeeded.callId, { approve: true });
  }
  assert.match(last.finished!.result!.trace[0].output, /uploaded/);
  assert.deepEqual(await client.run("Read src/a", options), last.finished!.result);
  const since = { labels, minStatusTime: new Date(Date.now() - 3_600_000) };
  assert.deepEqual(
    (await all(client.tasks(since))).map(({ id }) => id),
    [last.taskId],
  );

  await writeFile(`${workspace}/src/a`, "changed");
  await assert.rejects(client.run("Read src/a", options), { code: "ALREADY_EXISTS" });
  await client.delete(last.taskId);
  await assert.rejects(client.get(last.taskId), { reason: "TASK_NOT_FOUND" });
});

test("a patch for part of a repository leaves out what its top ignores", async () => {
  const top = await folderWith({
    ".gitignore":
      "\ufeff*.log\r\n!kept.log\r\n/p*/å/out/\r\n**/å/made \r\n/top\r\n/other/å/new\r\n",
    "packages/.gitignore": "å/near\n",
    "packages/å/a": "",
  });
  execFileSync("git", ["-C", top, "init", "--quiet"]);
  const { patch } = await client.run("Build it", { workspace: `${top}/packages/å` });
  assert.deepEqual(patch!.changedFiles, ["kept.log", "new", "top"]);
});

test("aborting a stream leaves the task, and cancelling ends it", async () => {
  const controller = new AbortController();
  let taskId = "";
  await assert.rejects(
    async () => {
      for await (const event of client.stream("Sleep", { signal: controller.signal })) {
        taskId = event.taskId;
        if (event.toolCall) controller.abort();
      }
    },
    { name: "AbortError" },
  );
  assert.equal((await client.get(taskId)).status, "TASK_STATUS_RUNNING");
  await client.cancel(taskId);
  const last = (await all(client.watch(taskId))).at(-1)!;
  assert.equal(last.finished!.result!.status, "TASK_STATUS_CANCELLED");
});

test("notes, memory, artifacts and commands", async () => {
  await client.run("Take notes", { tools: ["governance_note"], memory: "typescript" });
  assert.deepEqual(await client.notes("typescript"), ["Seen"]);
  const ours = async () =>
    (await client.memoryEntries("typescript")).filter(({ text }) => text === "Use npm");
  await client.deleteMemoryEntry("typescript", (await ours())[0].id);
  assert.deepEqual(await ours(), []);
  assert.equal(await client.clearCache(), 0);

  const artifactId = await client.uploadArtifact("x".repeat(2_000_000));
  assert.equal(`${await client.readArtifact(artifactId)}`, "x".repeat(2_000_000));
  await client.deleteArtifact(artifactId);
  await assert.rejects(client.readArtifact(artifactId), { code: "NOT_FOUND" });

  const project = await client.uploadFolder(await folderWith({ "requirements.txt": "six\n" }));
  assert.match(JSON.stringify(await client.detectSetup(project)), /requirements\.txt/);
  const replies = await all(client.runCommand("cat; exit 3", { stdin: "in" }));
  assert.deepEqual([`${replies[0].stdout}`, replies[1].exit!.code], ["in", 3]);
});

test("models can be listed and changed", async (t) => {
  t.after(() => client.setModels({ useSettings: true }));
  const { primary } = await client.defaultModels();
  assert.equal((await client.models({ pageSize: 1 }))[0].name, primary);
  assert.equal((await client.setModels({ fallback: "" })).fallback, "");
});

test("the operator reads a tenant's tasks and usage, and the status", async () => {
  const tenant = "typescript";
  const theirs = new Client(AGENT, { tenant });
  const startTime = new Date();
  await theirs.run("Do nothing");
  await theirs.run("Do nothing", { model: { primary: "scripted/large" } });

  const listed = await all(client.tasks({ allTenants: true, query: "nothing", startTime }));
  assert.deepEqual(
    listed.map((task) => task.tenant),
    [tenant, tenant],
  );
  const { rows, total } = await client.usage({ tenant, groupBy: ["model"], pageSize: 1 });
  assert.equal(rows.filter((row) => row.tasks === 1 && row.tokens > 0).length, 2);
  assert.equal(total!.tasks, 2);
  assert.equal((await theirs.usage()).rows[0].tokens, total!.tokens);
  assert.deepEqual((await theirs.usage({ groupBy: ["day"], endTime: new Date(0) })).rows, []);

  const { models, taskSlots } = await client.status();
  assert.ok(taskSlots > 0 && models.some((model) => model.isPrimary && model.calls > 0));
  await assert.rejects(theirs.status(), { reason: "OPERATOR_ONLY" });
  await assert.rejects(theirs.usage({ allTenants: true }), { reason: "OPERATOR_ONLY" });
  await assert.rejects(client.createConsoleLink({ tenant }), { reason: "NO_HTTP_PORT" });
});

test("a scoped token reaches one sandbox", async () => {
  await using sandbox = await new SandboxClient(AGENT).create();
  await sandbox.writeFile("a", "seen");
  const scope = { sandboxId: sandbox.id, readOnly: true, ttl: "1m" } as const;
  const { token } = await client.createScopedToken(scope);
  const shared = await new SandboxClient(AGENT, { token }).connect(sandbox.id);
  assert.equal(`${await shared.readFile("a")}`, "seen");
  await assert.rejects(shared.run("true"), { code: "PERMISSION_DENIED" });
});

test("schedules reach the service, which needs a cluster for them", async () => {
  const refusal = { code: "FAILED_PRECONDITION", message: /cluster/ };
  await assert.rejects(client.createSchedule({ goal: "Go" }, { interval: "1h" }), refusal);
  await assert.rejects(client.schedules(), refusal);
  await assert.rejects(client.deleteSchedule("a"), refusal);
  const both = client.createSchedule({ goal: "Go" }, { interval: "1h", cron: "@daily" });
  await assert.rejects(both, { reason: "BAD_REQUEST", message: /not both/ });
});

test("a tool's schema gives its input's type, and checks what JSON Schema can't", async () => {
  const even = tool({
    name: "even",
    description: "Takes an even number.",
    input: z.object({ number: z.number().refine((number) => number % 2 === 0, "is odd") }),
    // @ts-expect-error: no such field
    run: (input) => input.numbr as unknown,
  });
  const context = { taskId: "", callId: "", required: {} };
  await assert.rejects(even.call({ number: 1 }, context), /number: is odd/);
  const input = z.object({ when: z.date() });
  assert.throws(() => tool({ name: "a", description: "", input, run() {} }), {
    reason: "BAD_TOOL",
  });
});
