// A sandbox's commands: their requests, their input, and a handle on one that runs.

import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import type { Connection } from "./connection.js";
import { inMemory, piecesOf, type Content } from "./content.js";
import { hasReason, WorkcellError } from "./errors.js";
import * as pb from "./gen/sandbox.js";
import type { CallOptions, Init } from "./messages.js";

const rpc = pb.SandboxServiceDefinition.methods;

// Half of what one message may have. More input than this is streamed.
export const MAX_INLINE_BYTES = 16 * 1024 ** 2;
// A background command's output has no limit of its own.
const MAX_AWAITED_BYTES = 256 * 1024 ** 2;
const START_POLL_MS = 10;
export const ABANDON_MS = 2000;
// Linux's, whatever the caller's system is.
const SIGTERM = 15;
const SIGKILL = 9;

/** A string is a shell script, and an array is a program with its arguments. */
export type Command = string | readonly string[];

export interface Completed {
  stdout: Buffer;
  stderr: Buffer;
  exit: pb.Exit;
}

/** A command with an execId, which may still be running. */
export class Process {
  readonly #connection: Connection;
  readonly #names: { sandboxId: string; execId: string };

  /** @internal */
  constructor(connection: Connection, sandboxId: string, execId: string) {
    this.#connection = connection;
    this.#names = { sandboxId, execId };
  }

  get id(): string {
    return this.#names.execId;
  }

  /** Yields its output, from the byte `offset` on, and then its exit. */
  stream(options: { offset?: number } & CallOptions = {}): AsyncGenerator<pb.ExecResponse, void> {
    return attach(this.#connection, { ...this.#names, offset: options.offset }, options.signal);
  }

  wait(options: CallOptions = {}): Promise<Completed> {
    return collect(this.stream(options), MAX_AWAITED_BYTES);
  }

  /** Feeds a command that has `openStdin` or a terminal. No byte arrives twice. */
  async write(input: Content, options: { operationId?: string } & CallOptions = {}): Promise<void> {
    const request = { ...this.#names, operationId: options.operationId || randomUUID(), offset: 0 };
    for await (const data of piecesOf(input)) {
      await this.#connection.call(rpc.writeStdin, { ...request, data }, options.signal);
      request.offset += data.length;
    }
  }

  /** On a terminal, this types Ctrl-D. */
  async closeStdin({ signal }: CallOptions = {}): Promise<void> {
    const request = { ...this.#names, operationId: randomUUID(), close: true };
    await this.#connection.call(rpc.writeStdin, request, signal).catch(unlessClosed);
  }

  /** It goes to all that the command started. */
  async signal(number = SIGTERM, { signal }: CallOptions = {}): Promise<void> {
    await this.#connection.call(rpc.signal, { ...this.#names, signal: number }, signal);
  }

  async resize(rows: number, columns: number, { signal }: CallOptions = {}): Promise<void> {
    const request = { ...this.#names, size: { rows, columns } };
    await this.#connection.call(rpc.resizeTerminal, request, signal);
  }
}

export function commandFields(command: Command): Init<pb.ExecRequest> {
  // The service would take it for a request to attach.
  if (command.length === 0) {
    const message = "The command is empty. Give a script or argv.";
    throw new WorkcellError("INVALID_ARGUMENT", "BAD_COMMAND", message);
  }
  return typeof command === "string" ? { command } : { argv: command };
}

/** The input, if it can go in the request. */
export function inline(stdin: Content): Buffer | undefined {
  const bytes = inMemory(stdin);
  return bytes && bytes.length <= MAX_INLINE_BYTES ? bytes : undefined;
}

export async function* execute(
  connection: Connection,
  request: Init<pb.ExecRequest> & { sandboxId: string; execId: string },
  stdin: Content,
  signal: AbortSignal | undefined,
): AsyncGenerator<pb.ExecResponse, void> {
  const bytes = inline(stdin);
  if (bytes) return yield* attach(connection, { ...request, stdin: bytes }, signal);

  const { sandboxId, execId } = request;
  const process = new Process(connection, sandboxId, execId);
  const ended = new AbortController();
  const feed = async () => {
    await untilStarted(connection, { sandboxId, execId }, ended.signal);
    // The same for a repeated execId.
    const options = { operationId: "stdin", signal: ended.signal };
    await process.write(stdin, options);
    if (!request.openStdin && !request.terminal) await process.closeStdin(options);
  };
  const failures: unknown[] = [];
  // As in a shell's pipe, a command may end before it has read everything.
  const feeding = feed()
    .catch(unlessClosed)
    .catch(async (error: unknown) => {
      if (ended.signal.aborted) return;
      failures.push(error);
      await abandon(process); // or it would wait for the rest
    });
  try {
    for await (const reply of attach(connection, { ...request, openStdin: true }, signal)) {
      if (reply.started) await Promise.race([feeding, aborted(signal)]);
      if (failures.length) throw failures[0];
      yield reply;
    }
  } finally {
    ended.abort();
  }
}

/** Kills a command that nobody will read. If that fails, its timeout ends it. */
export async function abandon(process: Process): Promise<void> {
  await process.signal(SIGKILL, { signal: AbortSignal.timeout(ABANDON_MS) }).catch(() => {});
}

export async function collect(
  replies: AsyncIterable<pb.ExecResponse>,
  room = Infinity,
): Promise<Completed> {
  const stdout: Buffer[] = [];
  const stderr: Buffer[] = [];
  let exit: pb.Exit | undefined;
  for await (const reply of replies) {
    if (reply.stdout) stdout.push(reply.stdout);
    if (reply.stderr) stderr.push(reply.stderr);
    exit = reply.exit;
    if ((room -= sizeOf(reply)) < 0) {
      const message = "The output is too long to hold in memory. Read it with `stream`.";
      throw new WorkcellError("RESOURCE_EXHAUSTED", "OUTPUT_TOO_LARGE", message);
    }
  }
  if (exit) return { stdout: Buffer.concat(stdout), stderr: Buffer.concat(stderr), exit };
  throw new WorkcellError("UNAVAILABLE", "NO_EXIT", "The call ended before the command did.");
}

/** Yields each byte of a command's output once, however often it must attach again. */
async function* attach(
  connection: Connection,
  request: Init<pb.ExecRequest>,
  signal: AbortSignal | undefined,
): AsyncGenerator<pb.ExecResponse, void> {
  let offset = request.offset ?? 0;
  const attempt = () => connection.replies(rpc.exec, { ...request, offset }, signal);
  for await (const reply of connection.resume(attempt)) {
    offset += sizeOf(reply);
    yield reply;
  }
}

/** A foreground command's stream says nothing until it has output. Its end aborts this. */
async function untilStarted(
  connection: Connection,
  names: Init<pb.ExecRequest>,
  signal: AbortSignal,
): Promise<void> {
  for (;;) {
    try {
      for await (const reply of attach(connection, { ...names, background: true }, signal)) {
        if (reply.started) return;
      }
    } catch (error) {
      if (!hasReason(error, "EXEC_NOT_FOUND")) throw error;
    }
    await sleep(START_POLL_MS);
  }
}

function aborted(signal: AbortSignal | undefined): Promise<never> {
  return new Promise((_, reject) => {
    signal?.throwIfAborted();
    signal?.addEventListener("abort", () => reject(signal.reason as Error), { once: true });
  });
}

function sizeOf(reply: pb.ExecResponse): number {
  return (reply.stdout ?? reply.stderr)?.length ?? 0;
}

function unlessClosed(error: unknown): void {
  if (!hasReason(error, "STDIN_CLOSED")) throw error;
}
