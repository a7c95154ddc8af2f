import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { createHash, randomBytes, randomUUID } from "node:crypto";
import { once } from "node:events";
import { createReadStream, openAsBlob } from "node:fs";
import { chmod, readdir, readFile, symlink, writeFile } from "node:fs/promises";
import { createServer } from "node:http";
import { createRequire } from "node:module";
import { connect, type AddressInfo } from "node:net";
import { text } from "node:stream/consumers";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { Client, SandboxClient, WorkcellError } from "workcell";
import { all, Cable, folderWith, KERNEL, SANDBOX } from "./support.js";

// More than one message may have.
const LARGE = randomBytes(34 * 1024 ** 2);
const LARGE_SUM = createHash("sha256").update(LARGE).digest("hex");
const UPPER_SERVER = `
import socket
server = socket.create_server(("127.0.0.1", 7000))
print("ready", flush=True)
while connection := server.accept()[0]:
    connection.sendall(connection.makefile("rb").read().upper())
    connection.close()
`;

const client = new SandboxClient(SANDBOX);

test("a throwaway sandbox runs a program on its files", async () => {
  const files = { "main.py": "import os; print(input(), os.environ['A'])" };
  const options = { files, stdin: "blåbær", spec: { env: { A: "1" } } };
  assert.equal(`${(await client.run(["python3", "main.py"], options)).stdout}`, "blåbær 1\n");
  const { exit } = await client.run("sleep 60", { timeout: "200ms" });
  assert.equal(exit.reason, "EXIT_REASON_TIMEOUT");
});

test("a sandbox outlives its client until it is deleted", async () => {
  const first = new SandboxClient(SANDBOX);
  const options = { requestId: randomUUID(), ttl: "10m" } as const;
  const made = await first.create(options);
  assert.equal((await first.create(options)).id, made.id);
  await made.writeFile("note", "kept");
  const running = made.run("sleep 60");
  first.close();
  await assert.rejects(running, { reason: "CLIENT_CLOSED" });

  const sandbox = await client.connect(made.id);
  assert.equal(`${await sandbox.readFile("note")}`, "kept");
  assert.ok((await client.sandboxes({ pageSize: 1 })).some(({ id }) => id === made.id));
  assert.ok((await sandbox.keepAlive("1h")).expireTime!.getTime() > Date.now() + 55 * 60_000);
  assert.deepEqual([await sandbox.delete(), await sandbox.delete()], [true, false]);
  await assert.rejects(client.connect(made.id), { code: "NOT_FOUND", reason: "SANDBOX_NOT_FOUND" });
});

test("a command runs once across a cut, and its output has no gap", async (t) => {
  const cable = await Cable.to(SANDBOX, t);
  await using sandbox = await new SandboxClient(cable.address).create();
  cable.cutBefore = "\n1000";
  const { stdout } = await sandbox.run("echo ran >> log; seq 200000");
  assert.equal(cable.cutBefore, undefined);
  assert.equal(`${stdout}`, Array.from({ length: 200_000 }, (_, n) => `${n + 1}\n`).join(""));
  assert.equal(`${await sandbox.readFile("log")}`, "ran\n");
});

test("large input and files arrive once across cuts", async (t) => {
  const cable = await Cable.to(SANDBOX, t);
  await using sandbox = await new SandboxClient(cable.address).create();
  async function* pieces() {
    for (let start = 0; start < LARGE.length; start += 5_000_000) {
      await sleep(5);
      setTimeout(() => cable.cut(), 20);
      yield LARGE.subarray(start, start + 5_000_000);
    }
  }
  assert.equal(
    `${(await sandbox.run("sha256sum", { stdin: pieces() })).stdout}`,
    `${LARGE_SUM}  -\n`,
  );

  setTimeout(() => cable.cut(), 50);
  await sandbox.writeFile("large", LARGE);
  const folder = await folderWith({ copy: "old" });
  await assert.rejects(sandbox.downloadFile("missing", `${folder}/copy`), { code: "NOT_FOUND" });
  assert.equal(await readFile(`${folder}/copy`, "utf8"), "old");
  setTimeout(() => cable.cut(), 50);
  await sandbox.downloadFile("large", `${folder}/copy`);
  assert.ok(LARGE.equals(await readFile(`${folder}/copy`)));
  assert.deepEqual(await readdir(folder), ["copy"]);
  await assert.rejects(sandbox.downloadFile("large", folder), /not a regular file/);

  const files = { a: createReadStream(`${folder}/copy`), b: await openAsBlob(`${folder}/copy`) };
  const done = await client.run("cmp a b && head -c 3", { files, stdin: LARGE });
  assert.deepEqual(done.stdout, LARGE.subarray(0, 3));
});

test("input that fails writes nothing, and an aborted call kills its command", async () => {
  await using sandbox = await client.create();
  const missing = { code: "ENOENT" };
  await assert.rejects(sandbox.writeFile("whole", createReadStream("missing")), missing);
  const stdin = createReadStream("missing");
  await assert.rejects(sandbox.run("cat && touch whole", { stdin }), missing);

  const controller = new AbortController();
  const running = sandbox.run("echo $$ > pid; exec sleep 100", { signal: controller.signal });
  while (!(await sandbox.listDirectory()).length) await sleep(20);
  controller.abort(new RangeError("enough"));
  await assert.rejects(running, RangeError);
  const script = "while kill -0 $(cat pid); do sleep 0.05; done; ls";
  assert.equal(`${(await sandbox.run(script, { timeout: "20s" })).stdout}`, "pid\n");
});

test("a process takes input, a new size and signals", async () => {
  await using sandbox = await client.create();
  const cat = await sandbox.start("cat", { openStdin: true, stdin: new Blob(["a"]) });
  await sandbox.process(cat.id).write("b");
  await cat.closeStdin();
  assert.equal(`${(await cat.wait()).stdout}`, "ab");
  assert.equal(`${(await all(cat.stream({ offset: 1 })))[0].stdout}`, "b");

  const shell = await sandbox.start("read; stty size; sleep 100", { terminal: { rows: 5 } });
  await shell.resize(30, 100);
  await shell.write("\n");
  let seen = "";
  for await (const { stdout } of shell.stream())
    if ((seen += `${stdout}`).includes("30 100")) break;
  await shell.signal(9);
  assert.equal((await shell.wait()).exit.code, 137);
  const other = await sandbox.start(["sleep", "100"]);
  await sandbox.signal();
  assert.equal((await other.wait()).exit.code, 143);
});

test("files inside and outside the workspace", async () => {
  await using sandbox = await client.create();
  await assert.rejects(sandbox.writeFile("/tmp/a", LARGE), { reason: "OUTSIDE_WORKSPACE" });
  await sandbox.writeFile("/tmp/a", "one", { allowOutsideWorkspace: true });
  const read = await sandbox.readFile("/tmp/a", { allowOutsideWorkspace: true, offset: 1 });
  assert.equal(`${read}`, "ne");

  await sandbox.writeFile("src/run.sh", "echo old\n", { mode: 0o755 });
  await sandbox.writeFile("src/z", "");
  await sandbox.editFile("src/run.sh", [{ oldString: "old", newString: "new" }]);
  assert.equal(`${(await sandbox.run("src/run.sh")).stdout}`, "new\n");
  const entries = await sandbox.listDirectory("src", { pageSize: 1 });
  assert.deepEqual(
    entries.map(({ name, sizeBytes }) => [name, sizeBytes]),
    [
      ["run.sh", 9],
      ["z", 0],
    ],
  );
  assert.deepEqual((await sandbox.glob("*.sh")).paths, ["src/run.sh"]);
  assert.equal((await sandbox.grep("NEW", { ignoreCase: true })).matches.length, 1);

  const archive = `${await folderWith({})}/src.tar`;
  await sandbox.downloadArchive(archive, { path: "src" });
  assert.equal((await sandbox.uploadArchive(createReadStream(archive), { path: "copy" })).files, 2);
});

for (const isRepository of [false, true]) {
  test(`an upload has what git would add, ${isRepository ? "in" : "outside"} a repository`, async () => {
    const long = `${"å".repeat(90)}/${"b".repeat(120)}`;
    const sent = [".env.example", ".gitignore", "@odd\nname", "inner/a", "run.sh", long];
    const left = [".env", "a/.env.local", ".venv/a", "a/__pycache__/b", "build/a", "inner/.env"];
    const files = Object.fromEntries([...sent, ...left].map((name) => [name, "build/\n"]));
    const folder = await folderWith(files);
    await chmod(`${folder}/run.sh`, 0o700);
    await symlink("../outside", `${folder}/link`);
    const git = (...words: string[]) => execFileSync("git", ["-C", folder, ...words]);
    git("init", "--quiet", "inner");
    if (isRepository) {
      git("init", "--quiet");
      git("add", "--force", "build/a");
      git("config", "core.fsmonitor", "touch ran");
    }

    await using sandbox = await client.create();
    await sandbox.upload(folder);
    const found = `${(await sandbox.run("find . ! -type d -printf '%P\\0'")).stdout}`.split("\0");
    assert.deepEqual(
      found.sort(),
      ["", "link", ...sent, ...(isRepository ? ["build/a"] : [])].sort(),
    );
    const facts = await sandbox.run("stat -c %a run.sh .gitignore; readlink link");
    assert.equal(`${facts.stdout}`, "755\n644\n../outside\n");
    assert.ok(!(await readdir(folder)).includes("ran"));

    await writeFile(Buffer.from(`${folder}/\xff`, "latin1"), "");
    await assert.rejects(sandbox.upload(folder), { reason: "UNREADABLE_FILE" });
    await assert.rejects(sandbox.upload(`${folder}/run.sh`), { reason: "BAD_FOLDER" });
  });
}

test("a checkpoint starts forks, and a paused sandbox is found by its labels", async () => {
  const labels = { test: randomUUID() };
  await using sandbox = await client.create({ labels });
  await sandbox.writeFile("a", "saved");
  const { id } = await sandbox.checkpoint({ labels });
  await sandbox.writeFile("a", "later");
  await using fork = await client.create({ checkpointId: id });
  assert.equal(`${await fork.readFile("a")}`, "saved");
  assert.equal((await client.getCheckpoint(id)).sandboxId, sandbox.id);
  assert.equal((await client.checkpoints({ labels }))[0].id, id);
  await client.deleteCheckpoint(id);
  assert.deepEqual(await client.checkpoints({ labels }), []);

  await sandbox.pause();
  const [paused] = await client.sandboxes({ labels, state: "SANDBOX_STATE_PAUSED" });
  const again = await client.connect(paused.id);
  await assert.rejects(again.readFile("a"), { reason: "SANDBOX_PAUSED" });
  assert.equal((await again.resume()).state, "SANDBOX_STATE_RUNNING");
  assert.equal(`${await again.readFile("a")}`, "later");
});

test("a cell runs once across a cut, and says when its variables are gone", async (t) => {
  const cable = await Cable.to(KERNEL, t);
  await using sandbox = await new SandboxClient(cable.address).create();
  await sandbox.runCode("import time; runs = 0");
  cable.cutBefore = "second";
  const cell = await sandbox.runCode(
    "runs += 1; print('first', flush=True); time.sleep(0.3); print('second'); runs",
  );
  assert.deepEqual([cable.cutBefore, cell.stdout, cell.text], [undefined, "first\nsecond\n", "1"]);
  await sandbox.pause();
  await sandbox.resume();
  const { stateLost, error } = await sandbox.runCode("runs");
  assert.deepEqual([Boolean(stateLost), error?.name], [true, "NameError"]);
});

test("aborting a call interrupts its cell, and keeps the variables", async () => {
  await using sandbox = await new SandboxClient(KERNEL).create();
  await sandbox.runCode("kept = 1");
  const endless = sandbox.runCode("while True: pass", { signal: AbortSignal.timeout(500) });
  await assert.rejects(endless);
  assert.equal((await sandbox.runCode("kept", { timeout: { seconds: 20 } })).text, "1");
});

test("snapshots and patches", async () => {
  await using sandbox = await client.create();
  await sandbox.writeFile("a", "one\n");
  const base = (await sandbox.snapshot()).snapshotId;
  await sandbox.trackFiles();
  await sandbox.run("echo two >> a");
  assert.deepEqual((await sandbox.fileUse()).changedPaths.map(String), ["a"]);
  const patched = await sandbox.applyPatch(base, await sandbox.diff(base), { snapshotOnly: true });
  assert.equal(`${(await sandbox.readSnapshot(patched, "a")).data}`, "one\ntwo\n");
});

test("a forwarded port carries half-closed connections", async () => {
  await using sandbox = await client.create();
  const errors: WorkcellError[] = [];
  const forwarded = await sandbox.forwardPort(7000, { onError: (error) => errors.push(error) });
  const ask = (data: string) => text(connect(forwarded.port, "127.0.0.1").end(data));
  assert.equal(await ask(""), "");
  while (!errors.length) await sleep(20);
  assert.match(errors[0].message, /7000/);

  await (await sandbox.start(["python3", "-c", UPPER_SERVER])).stream().next();
  const answers = await Promise.all([ask("a".repeat(3_000_000)), ask("b")]);
  assert.deepEqual(answers, ["A".repeat(3_000_000), "B"]);
  await forwarded.close();
  await assert.rejects(ask(""), { code: "ECONNREFUSED" });
});

test("fetch goes through the gate", async (t) => {
  const server = createServer((_, response) => response.end("hi")).listen(0, "127.0.0.1");
  t.after(() => server.close());
  await once(server, "listening");
  const url = `http://127.0.0.1:${(server.address() as AddressInfo).port}/`;
  assert.equal(`${(await client.fetch(url, { allowedHosts: ["127.0.0.1"] })).body}`, "hi");
  await assert.rejects(client.fetch(url), { reason: "HOST_NOT_ALLOWED" });
});

test("a mistake is refused by the compiler, and again at run time", async () => {
  const refused = (call: Promise<unknown>, message: RegExp) =>
    assert.rejects(call, { reason: "BAD_REQUEST", message });
  // @ts-expect-error: no such field
  await refused(client.create({ limits: { memory: 1 } }), /limits has no field "memory"/);
  // @ts-expect-error: seconds or milliseconds?
  await refused(client.run("true", { timeout: 30 }), /timeout takes .* unit/);
  // @ts-expect-error: not an array
  await refused(client.create({ allowedHosts: "example.com" }), /takes an array/);
  // @ts-expect-error: not a string
  await refused(client.create({ env: { PORT: 80 } }), /env is not valid/);
  // @ts-expect-error: no such value
  await refused(client.sandboxes({ state: "PAUSED" }), /SANDBOX_STATE_PAUSED/);
  await refused(client.create({ limits: { processes: -1 } }), /processes is not valid/);
  await assert.rejects(client.run(""), { reason: "BAD_COMMAND", message: /empty/ });
});

test("a wrong token, port or address is named", async (t) => {
  const stranger = new SandboxClient(SANDBOX, { token: "wrong" });
  await assert.rejects(stranger.sandboxes(), { code: "UNAUTHENTICATED" });
  await assert.rejects(new Client(SANDBOX).schedules(), { reason: "WRONG_SERVICE" });
  assert.throws(() => new SandboxClient(SANDBOX, { token: "a\nb" }), { reason: "CONFIGURATION" });

  const cable = await Cable.to(SANDBOX, t);
  const impatient = new SandboxClient(cable.address, { reconnectSeconds: 0.3 });
  await impatient.sandboxes();
  cable.close();
  await assert.rejects(impatient.sandboxes(), { code: "UNAVAILABLE", message: /workcell serve/ });
});

test("CommonJS gets the same classes", { skip: !process.features.require_module }, () => {
  const required = createRequire(import.meta.url)("workcell") as { WorkcellError: unknown };
  assert.equal(required.WorkcellError, WorkcellError);
});
