// The sandbox service's client: it makes and finds sandboxes and checkpoints.

import { randomUUID } from "node:crypto";
import { collect, commandFields, MAX_INLINE_BYTES } from "./commands.js";
import type { Command, Completed } from "./commands.js";
import { Connection, gather } from "./connection.js";
import { holdErrors, inMemory, type Content } from "./content.js";
import * as pb from "./gen/sandbox.js";
import type { CallOptions, Init, Options } from "./messages.js";
import { Sandbox, type ExecOptions } from "./sandbox.js";
import type { ClientOptions } from "./settings.js";

const { fullName, methods: rpc } = pb.SandboxServiceDefinition;

export type CreateOptions = Options<pb.SandboxSpec> & {
  /** A repeat gives the same sandbox while that lives. */
  requestId?: string | undefined;
};

export type ThrowawayOptions = Omit<ExecOptions, "execId" | "offset" | "openStdin"> & {
  spec?: Init<pb.SandboxSpec> | undefined;
  /** Files to put in the sandbox first, by path. */
  files?: Record<string, Content> | undefined;
};

/** WORKCELL_SANDBOX_TOKEN comes before WORKCELL_TOKEN. An idle client keeps no process alive. */
export class SandboxClient {
  readonly #connection: Connection;

  constructor(address = "127.0.0.1:50052", options: ClientOptions = {}) {
    const variables = ["WORKCELL_SANDBOX_TOKEN", "WORKCELL_TOKEN"];
    this.#connection = new Connection(fullName, address, options, variables);
  }

  /** Ends this client's calls. Its sandboxes stay. */
  close(): void {
    this.#connection.close();
  }

  /** Runs a command in a throwaway sandbox. */
  async run(command: Command, options: ThrowawayOptions = {}): Promise<Completed> {
    const { spec, files = {}, stdin = "", signal, ...fields } = options;
    const contents = [stdin, ...Object.values(files)];
    const size = contents.reduce((sum, each) => sum + (inMemory(each)?.length ?? Infinity), 0);
    if (size <= MAX_INLINE_BYTES) {
      const input = { stdin, files } as Init<pb.ExecRequest>;
      const request = { ...fields, ...commandFields(command), ...input, spec };
      return collect(this.#connection.replies(rpc.exec, request, signal));
    }
    contents.forEach(holdErrors);
    const sandbox = await this.create({ ...spec, signal });
    try {
      for (const [path, content] of Object.entries(files)) {
        await sandbox.writeFile(path, content, { signal });
      }
      return await sandbox.run(command, { ...fields, stdin, signal });
    } finally {
      await sandbox.delete();
    }
  }

  /** A sandbox that stays until it is deleted or expires. */
  async create({ requestId, signal, ...spec }: CreateOptions = {}): Promise<Sandbox> {
    const request = { requestId: requestId || randomUUID(), spec };
    const { sandbox } = await this.#connection.call(rpc.createSandbox, request, signal);
    return new Sandbox(this.#connection, sandbox!.id);
  }

  /** A sandbox that exists, running or paused. It stays as it is. */
  async connect(sandboxId: string, options: CallOptions = {}): Promise<Sandbox> {
    const sandbox = new Sandbox(this.#connection, sandboxId);
    await sandbox.describe({ ...options, peek: true });
    return sandbox;
  }

  /** All of the caller's, or those with the given `labels` or `state`. */
  sandboxes({ signal, ...fields }: Options<pb.ListSandboxesRequest> = {}): Promise<pb.Sandbox[]> {
    const pages = this.#connection.pages(rpc.listSandboxes, fields, signal);
    return gather(pages, (page) => page.sandboxes);
  }

  /** How long sandboxes ran in each recent hour. `Client.usage` adds these up. */
  usage(options: Options<pb.ListSandboxUsageRequest> = {}): Promise<pb.SandboxUsage[]> {
    const { signal, ...fields } = options;
    const pages = this.#connection.pages(rpc.listSandboxUsage, fields, signal);
    return gather(pages, (page) => page.hours);
  }

  /** All of the caller's, or those with the given `labels`; newest first. */
  checkpoints(options: Options<pb.ListCheckpointsRequest> = {}): Promise<pb.Checkpoint[]> {
    const { signal, ...fields } = options;
    const pages = this.#connection.pages(rpc.listCheckpoints, fields, signal);
    return gather(pages, (page) => page.checkpoints);
  }

  async getCheckpoint(checkpointId: string, { signal }: CallOptions = {}): Promise<pb.Checkpoint> {
    return (await this.#connection.call(rpc.getCheckpoint, { checkpointId }, signal)).checkpoint!;
  }

  async deleteCheckpoint(checkpointId: string, { signal }: CallOptions = {}): Promise<void> {
    await this.#connection.call(rpc.deleteCheckpoint, { checkpointId }, signal);
  }

  /** A GET through the egress gate, which needs `allowedHosts`. */
  fetch(url: string, options: Options<pb.FetchRequest, "url"> = {}): Promise<pb.FetchResponse> {
    const { signal, ...fields } = options;
    return this.#connection.call(rpc.fetch, { ...fields, url }, signal);
  }
}
