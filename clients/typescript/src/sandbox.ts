// A handle on one sandbox. Each method's options are the other fields of its RPC's request.

import { randomUUID } from "node:crypto";
import { cellEvents, collectCell, type Cell } from "./cells.js";
import { abandon, collect, commandFields, execute, inline, Process } from "./commands.js";
import { ABANDON_MS, type Command, type Completed } from "./commands.js";
import { gather, type Connection, type Method } from "./connection.js";
import { holdErrors, joined, saveAs, withSource, type Content } from "./content.js";
import { hasCode } from "./errors.js";
import { withFolder } from "./folder.js";
import * as pb from "./gen/sandbox.js";
import type { CallOptions, DurationInit, Init, Options } from "./messages.js";
import { forward, type ForwardedPort, type ForwardOptions } from "./ports.js";

const rpc = pb.SandboxServiceDefinition.methods;

const DEFAULT_OUTPUT_BYTES = 16 * 1024 ** 2;

type Own<Request extends { sandboxId?: string }, Set extends keyof Request = never> = Options<
  Request,
  "sandboxId" | Set
>;

export type ExecOptions = Own<
  pb.ExecRequest,
  "command" | "argv" | "stdin" | "spec" | "files" | "background"
> & {
  /** Standard input, of any size. */
  stdin?: Content | undefined;
};
export type CodeOptions = Own<pb.RunCodeRequest, "code">;

/** With `await using`, the sandbox is deleted at the end of the block. */
export class Sandbox implements AsyncDisposable {
  readonly id: string;
  readonly #connection: Connection;

  /** @internal */
  constructor(connection: Connection, id: string) {
    this.id = id;
    this.#connection = connection;
  }

  // Its life

  async describe(options: Own<pb.GetSandboxRequest> = {}): Promise<pb.Sandbox> {
    return (await this.#call(rpc.getSandbox, options)).sandbox!;
  }

  /** It lives at least that long from now, even if idle. */
  keepAlive(duration: DurationInit, options: CallOptions = {}): Promise<pb.Sandbox> {
    return this.describe({ ...options, keepAlive: duration });
  }

  /** Ends its processes and keeps its files. */
  async pause(options: Own<pb.PauseSandboxRequest> = {}): Promise<pb.Sandbox> {
    return (await this.#call(rpc.pauseSandbox, options)).sandbox!;
  }

  async resume(options: Own<pb.ResumeSandboxRequest> = {}): Promise<pb.Sandbox> {
    return (await this.#call(rpc.resumeSandbox, options)).sandbox!;
  }

  /** Saves its files. `client.create({ checkpointId })` starts a sandbox from them. */
  async checkpoint(options: Own<pb.CreateCheckpointRequest> = {}): Promise<pb.Checkpoint> {
    const requestId = options.requestId || randomUUID();
    return (await this.#call(rpc.createCheckpoint, { ...options, requestId })).checkpoint!;
  }

  /** Gives false if it had gone already. */
  async delete(options: Own<pb.DeleteSandboxRequest> = {}): Promise<boolean> {
    try {
      await this.#call(rpc.deleteSandbox, options);
      return true;
    } catch (error) {
      if (hasCode(error, "NOT_FOUND")) return false;
      throw error;
    }
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await this.delete();
  }

  // Commands and code

  /** Aborting the call kills the command, unless you gave it an `execId`. */
  async run(command: Command, options: ExecOptions = {}): Promise<Completed> {
    const fields = { ...options, execId: options.execId || randomUUID() };
    // Streamed input would lift the service's own limit.
    if (!inline(options.stdin ?? "")) fields.maxOutputBytes ||= DEFAULT_OUTPUT_BYTES;
    try {
      return await collect(this.stream(command, fields));
    } catch (error) {
      if (options.signal?.aborted && !options.execId) await abandon(this.process(fields.execId));
      throw error;
    }
  }

  /** Yields output, then the exit. The command runs once, even if the service restarts. */
  stream(command: Command, options: ExecOptions = {}): AsyncGenerator<pb.ExecResponse, void> {
    return this.#execute(command, options, false);
  }

  /** Leaves the command running. */
  async start(command: Command, options: ExecOptions = {}): Promise<Process> {
    const execId = options.execId || randomUUID();
    for await (const reply of this.#execute(command, { ...options, execId }, true)) {
      if (reply.started) break;
    }
    return this.process(execId);
  }

  /** A command that was started earlier, perhaps by another program. */
  process(execId: string): Process {
    return new Process(this.#connection, this.id, execId);
  }

  /** It goes to every process of every command. SIGTERM if unset. */
  signal(number?: number, options: CallOptions = {}): Promise<void> {
    return this.process("").signal(number, options);
  }

  /**
   * Runs a cell on a kernel that keeps its variables. A failure is the cell's `error`.
   * Aborting the call interrupts the cell, unless you gave it a `runId`.
   */
  async runCode(code: string, options: CodeOptions = {}): Promise<Cell> {
    const runId = options.runId || randomUUID();
    try {
      return await collectCell(this.streamCode(code, { ...options, runId }));
    } catch (error) {
      if (options.signal?.aborted && !options.runId) {
        const signal = AbortSignal.timeout(ABANDON_MS);
        await this.interruptCode({ runId, signal }).catch(() => {}); // Its timeout would end it.
      }
      throw error;
    }
  }

  /** Yields a cell's events. It runs once, even if the service restarts. */
  streamCode(code: string, options: CodeOptions = {}): AsyncGenerator<pb.RunCodeResponse, void> {
    const [request, signal] = this.#split({ ...options, code });
    const runId = request.runId || randomUUID();
    return cellEvents(this.#connection, { ...request, runId }, signal);
  }

  /** Interrupts the cell with that `runId`, or else every cell of the `context`. */
  async interruptCode(options: Own<pb.InterruptCodeRequest> = {}): Promise<void> {
    await this.#call(rpc.interruptCode, options);
  }

  // Files

  readFile(path: string, options: Own<pb.ReadFileRequest, "path"> = {}): Promise<Buffer> {
    return this.#read(rpc.readFile, { ...options, path }, joined);
  }

  /** As `readFile`, but into a local file, so that it need not fit in memory. */
  downloadFile(
    path: string,
    localPath: string,
    options: Own<pb.ReadFileRequest, "path"> = {},
  ): Promise<void> {
    return this.#read(rpc.readFile, { ...options, path }, (pieces) => saveAs(localPath, pieces));
  }

  writeFile(
    path: string,
    content: Content,
    options: Own<pb.WriteFileRequest, "path" | "data"> = {},
  ): Promise<pb.WriteFileResponse> {
    return this.#send(rpc.writeFile, { ...options, path }, content);
  }

  editFile(
    path: string,
    edits: readonly Init<pb.Edit>[],
    options: Own<pb.EditFileRequest, "path" | "edits"> = {},
  ): Promise<pb.EditFileResponse> {
    return this.#call(rpc.editFile, once({ ...options, path, edits }));
  }

  /** Copies what git would track or add in a local folder into the workspace, or into `path`. */
  upload(
    folder: string,
    options: Own<pb.UploadArchiveRequest, "data" | "unwrap"> = {},
  ): Promise<pb.UploadArchiveResponse> {
    const [first, signal] = this.#split(once(options));
    return withFolder(folder, (archive) =>
      this.#connection.send(rpc.uploadArchive, first, archive, signal),
    );
  }

  uploadArchive(
    archive: Content,
    options: Own<pb.UploadArchiveRequest, "data"> = {},
  ): Promise<pb.UploadArchiveResponse> {
    return this.#send(rpc.uploadArchive, options, archive);
  }

  /** Saves the workspace, or `path`, as a tar archive. Unpack it as you would a stranger's. */
  downloadArchive(localPath: string, options: Own<pb.DownloadArchiveRequest> = {}): Promise<void> {
    return this.#read(rpc.downloadArchive, options, (pieces) => saveAs(localPath, pieces));
  }

  listDirectory(
    path = "",
    options: Own<pb.ListDirectoryRequest, "path"> = {},
  ): Promise<pb.DirectoryEntry[]> {
    const pages = this.#connection.pages(rpc.listDirectory, ...this.#split({ ...options, path }));
    return gather(pages, (page) => page.entries);
  }

  glob(pattern: string, options: Own<pb.GlobRequest, "pattern"> = {}): Promise<pb.GlobResponse> {
    return this.#call(rpc.glob, { ...options, pattern });
  }

  grep(pattern: string, options: Own<pb.GrepRequest, "pattern"> = {}): Promise<pb.GrepResponse> {
    return this.#call(rpc.grep, { ...options, pattern });
  }

  // Snapshots and patches

  snapshot(options: Own<pb.SnapshotRequest> = {}): Promise<pb.SnapshotResponse> {
    return this.#call(rpc.snapshot, once(options));
  }

  /** A patch for `git apply`, to the present files or to `toSnapshotId`. */
  diff(
    fromSnapshotId: string,
    options: Own<pb.DiffRequest, "fromSnapshotId"> = {},
  ): Promise<Buffer> {
    return this.#read(rpc.diff, { ...options, fromSnapshotId }, joined);
  }

  /** Gives the id of the snapshot that results. */
  async applyPatch(
    baseSnapshotId: string,
    patch: Content,
    options: Own<pb.ApplyPatchRequest, "baseSnapshotId" | "data"> = {},
  ): Promise<string> {
    return (await this.#send(rpc.applyPatch, { ...options, baseSnapshotId }, patch)).snapshotId;
  }

  readSnapshot(
    snapshotId: string,
    path: string,
    options: CallOptions = {},
  ): Promise<pb.ReadSnapshotResponse> {
    return this.#call(rpc.readSnapshot, { ...options, snapshotId, path });
  }

  async trackFiles(options: Own<pb.TrackFilesRequest> = {}): Promise<void> {
    await this.#call(rpc.trackFiles, once(options));
  }

  /** Ends `trackFiles`, and says what commands have read and written since. */
  fileUse(options: CallOptions = {}): Promise<pb.ListFileUseResponse> {
    return this.#call(rpc.listFileUse, options);
  }

  // Ports

  /** Opens a port on 127.0.0.1 that leads to the sandbox's, until it is closed. */
  forwardPort(port: number, options: ForwardOptions = {}): Promise<ForwardedPort> {
    return forward(this.#connection, this.id, port, options);
  }

  /** An expiring `url` at which a browser reaches the HTTP server on that port. */
  preview(
    port: number,
    options: Own<pb.CreatePreviewRequest, "port"> = {},
  ): Promise<pb.CreatePreviewResponse> {
    return this.#call(rpc.createPreview, { ...options, port });
  }

  #execute(command: Command, options: ExecOptions, background: boolean) {
    const [{ stdin = "", execId, ...fields }, signal] = this.#split(options);
    const request = { ...fields, ...commandFields(command), background };
    holdErrors(stdin);
    return execute(this.#connection, { ...request, execId: execId || randomUUID() }, stdin, signal);
  }

  #call<Request, Reply>(method: Method<Request, Reply>, options: Options<NoInfer<Request>>) {
    const [request, signal] = this.#split(options);
    return this.#connection.call(method, request as Init<Request>, signal);
  }

  #read<Request, T>(
    method: Method<Request, { data: Buffer }>,
    options: Options<NoInfer<Request>>,
    consume: (pieces: AsyncIterable<Buffer>) => Promise<T>,
  ) {
    const [request, signal] = this.#split(options);
    return this.#connection.read(method, request as Init<Request>, consume, signal);
  }

  #send<Request extends { data: Buffer }, Reply>(
    method: Method<Request, Reply>,
    options: Options<NoInfer<Request>>,
    content: Content,
  ) {
    const [first, signal] = this.#split(once(options));
    return withSource(content, (source) =>
      this.#connection.send(method, first as Init<Request>, source, signal),
    );
  }

  /** A request for this sandbox, and the signal that came with its fields. */
  #split<Given extends CallOptions>({ signal, ...fields }: Given) {
    return [{ ...fields, sandboxId: this.id }, signal] as const;
  }
}

/** With this id, a change takes effect once, however often its call is repeated. */
function once<Given extends object>(options: Given & { operationId?: string | undefined }) {
  return { ...options, operationId: options.operationId || randomUUID() };
}
