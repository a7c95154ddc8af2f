// The agent service's client.

import { createHash, randomUUID } from "node:crypto";
import { Connection, gather } from "./connection.js";
import { withSource, type Content, type Source } from "./content.js";
import { withWorkspace } from "./folder.js";
import * as pb from "./gen/agent.js";
import type { ExecResponse } from "./gen/sandbox.js";
import type { CallOptions, Init, Options } from "./messages.js";
import type { ClientOptions } from "./settings.js";
import { Tasks } from "./tasks.js";
import type { Tool } from "./tools.js";

const { fullName, methods: rpc } = pb.AgentServiceDefinition;

const FOLDER_LABEL = "workcell-folder";
const UPLOAD_LABEL = "workcell-upload";

export type TaskOptions = Options<pb.RunTaskRequest, "goal" | "tools" | "workspace"> & {
  /** Names of the service's tools, which replace the default ones, and tools to run here. */
  tools?: readonly (string | Tool)[] | undefined;
  /** The files to work on. A string is the path of a local folder to upload. */
  workspace?: string | Init<pb.Workspace> | undefined;
};

export interface WatchOptions extends CallOptions {
  /** The last sequence number already seen. */
  afterSequence?: number | undefined;
  /** Also yields the end of what each running command and model call has written so far. */
  recap?: boolean | undefined;
  /** Its unanswered calls to these are answered. */
  tools?: readonly Tool[] | undefined;
}

export type Answer =
  { approve: boolean } | { deny: string } | { output: string } | { error: string };

/** An idle client keeps no process alive. */
export class Client {
  readonly #connection: Connection;
  readonly #tasks: Tasks;

  constructor(address = "127.0.0.1:50051", options: ClientOptions = {}) {
    this.#connection = new Connection(fullName, address, options, ["WORKCELL_TOKEN"]);
    this.#tasks = new Tasks(this.#connection);
  }

  /** Ends this client's calls. Its tasks go on. */
  close(): void {
    this.#connection.close();
  }

  // Tasks

  /** As `stream`, but gives only the result. A task that fails is a result, not an error. */
  async run(goal: string, options: TaskOptions = {}): Promise<pb.Result> {
    let result: pb.Result | undefined;
    for await (const event of this.stream(goal, options)) result = event.finished?.result;
    return result!;
  }

  /** Starts a task and yields its events, `finished` last. Leaving does not stop the task. */
  async *stream(goal: string, options: TaskOptions = {}): AsyncGenerator<pb.Event, void> {
    const { tools = [], workspace, signal, ...fields } = options;
    const functions = tools.filter((each) => typeof each !== "string");
    const run: Init<pb.RunTaskRequest> = {
      ...fields,
      ...(typeof workspace === "string" ? await this.#upload(workspace, options) : { workspace }),
      goal,
      requestId: fields.requestId || randomUUID(),
      tools: tools.filter((each) => typeof each === "string"),
      clientTools: [...(fields.clientTools ?? []), ...functions.map((each) => each.declaration)],
    };
    yield* this.#tasks.follow({ run }, functions, signal);
  }

  /** Yields a task's events, to its end. */
  async *watch(taskId: string, options: WatchOptions = {}): AsyncGenerator<pb.Event, void> {
    const { afterSequence = 0, recap = false, tools = [], signal } = options;
    // A call that still waits may be older than the point where the caller resumes.
    const start = { taskId, afterSequence: tools.length ? 0 : afterSequence, recap };
    for await (const event of this.#tasks.follow(start, tools, signal)) {
      if (!event.sequence || event.sequence > afterSequence) yield event;
    }
  }

  get(taskId: string, { signal }: CallOptions = {}): Promise<pb.Task> {
    return this.#tasks.get(taskId, signal);
  }

  /** Newest first, through all pages. */
  async *tasks(options: Options<pb.ListTasksRequest> = {}): AsyncGenerator<pb.Task, void> {
    const { signal, ...fields } = options;
    for await (const page of this.#connection.pages(rpc.listTasks, fields, signal)) {
      yield* page.tasks;
    }
  }

  /** Each file that the `filesChanged` event with this number changed. */
  async *stepDiff(
    taskId: string,
    sequence: pb.Event["sequence"],
    options: CallOptions & { path?: string } = {},
  ): AsyncGenerator<pb.FileDiff, void> {
    const { signal, ...fields } = options;
    const request = { taskId, sequence, ...fields };
    for await (const page of this.#connection.pages(rpc.getStepDiff, request, signal)) {
      yield* page.files;
    }
  }

  async cancel(taskId: string, { signal }: CallOptions = {}): Promise<void> {
    await this.#connection.call(rpc.cancelTask, { taskId }, signal);
  }

  async delete(taskId: string, { signal }: CallOptions = {}): Promise<void> {
    await this.#connection.call(rpc.deleteTask, { taskId }, signal);
  }

  async sendMessage(
    taskId: string,
    text: string,
    { requestId, signal }: Options<pb.SendMessageRequest, "taskId" | "text"> = {},
  ): Promise<void> {
    const request = { taskId, text, requestId: requestId || randomUUID() };
    await this.#connection.call(rpc.sendMessage, request, signal);
  }

  async answer(
    taskId: string,
    callId: string,
    answer: Answer,
    { requestId, signal }: { requestId?: string | undefined } & CallOptions = {},
  ): Promise<void> {
    const request = { ...answer, taskId, callId, requestId };
    await this.#connection.call(rpc.answerToolCall, request, signal);
  }

  /** Yields a script's output, then its exit. It is never repeated, so an outage ends it. */
  async *runCommand(
    command: string,
    { signal, ...fields }: Options<pb.RunCommandRequest, "command"> = {},
  ): AsyncGenerator<ExecResponse, void> {
    const replies = this.#connection.replies(rpc.runCommand, { ...fields, command }, signal);
    for await (const { piece } of replies) yield piece!;
  }

  // Artifacts

  uploadArtifact(content: Content, { signal }: CallOptions = {}): Promise<string> {
    return withSource(content, (source) => this.#store(source, signal));
  }

  /** Gives an artifact for `workspace.artifactId`, of what git would track or add there. */
  uploadFolder(folder: string, { signal }: CallOptions = {}): Promise<string> {
    return withWorkspace(folder, (archive) => this.#store(archive, signal));
  }

  readArtifact(artifactId: string, { signal }: CallOptions = {}): Promise<Buffer> {
    return this.#tasks.readArtifact(artifactId, signal);
  }

  async deleteArtifact(artifactId: string, { signal }: CallOptions = {}): Promise<void> {
    await this.#connection.call(rpc.deleteArtifact, { artifactId }, signal);
  }

  /** What a task with `detectSetup` would choose for this uploaded archive. */
  async detectSetup(
    artifactId: string,
    { signal, ...fields }: Options<pb.DetectSetupRequest, "artifactId"> = {},
  ): Promise<pb.DetectedSetup> {
    return (await this.#connection.call(rpc.detectSetup, { ...fields, artifactId }, signal)).setup!;
  }

  // Models

  /** The primary, the fallback and then the others, if their names contain `query`. */
  models({ signal, ...fields }: Options<pb.ListModelsRequest> = {}): Promise<pb.Model[]> {
    return gather(this.#connection.pages(rpc.listModels, fields, signal), (page) => page.models);
  }

  async defaultModels({ signal }: CallOptions = {}): Promise<pb.DefaultModels> {
    return (await this.#connection.call(rpc.listModels, { pageSize: 1 }, signal)).defaults!;
  }

  /** Only the operator may. */
  async setModels({ signal, ...fields }: Options<pb.SetModelsRequest>): Promise<pb.DefaultModels> {
    return (await this.#connection.call(rpc.setModels, fields, signal)).defaults!;
  }

  /** Gives the number of replies that were forgotten. */
  async clearCache({ signal }: CallOptions = {}): Promise<number> {
    return (await this.#connection.call(rpc.clearCache, {}, signal)).removed;
  }

  // Usage and status

  /** The `rows` of all pages, and their `total`. */
  async usage(options: Options<pb.GetUsageRequest> = {}): Promise<pb.GetUsageResponse> {
    const { signal, ...fields } = options;
    const pages = await gather(this.#connection.pages(rpc.getUsage, fields, signal), (p) => [p]);
    return { ...pages.at(-1)!, rows: pages.flatMap((page) => page.rows) };
  }

  /** The queue and each model's health. Only the operator may. */
  status({ signal }: CallOptions = {}): Promise<pb.GetStatusResponse> {
    return this.#connection.call(rpc.getStatus, {}, signal);
  }

  // Schedules

  async createSchedule(
    task: Init<pb.RunTaskRequest>,
    { requestId, signal, ...timing }: Options<pb.Timing> & { requestId?: string | undefined },
  ): Promise<pb.Schedule> {
    const request = { requestId: requestId || randomUUID(), timing, task };
    return (await this.#connection.call(rpc.createSchedule, request, signal)).schedule!;
  }

  schedules({ signal, ...fields }: Options<pb.ListSchedulesRequest> = {}): Promise<pb.Schedule[]> {
    const pages = this.#connection.pages(rpc.listSchedules, fields, signal);
    return gather(pages, (page) => page.schedules);
  }

  async deleteSchedule(scheduleId: string, { signal }: CallOptions = {}): Promise<void> {
    await this.#connection.call(rpc.deleteSchedule, { scheduleId }, signal);
  }

  // Records and tokens

  notes(proposalId: string, { signal }: CallOptions = {}): Promise<string[]> {
    const pages = this.#connection.pages(rpc.listNotes, { proposalId }, signal);
    return gather(pages, (page) => page.notes);
  }

  memoryEntries(memory: string, { signal }: CallOptions = {}): Promise<pb.MemoryEntry[]> {
    const pages = this.#connection.pages(rpc.listMemoryEntries, { memory }, signal);
    return gather(pages, (page) => page.entries);
  }

  async deleteMemoryEntry(
    memory: string,
    entryId: string,
    { signal }: CallOptions = {},
  ): Promise<void> {
    await this.#connection.call(rpc.deleteMemoryEntry, { memory, entryId }, signal);
  }

  /** A short-lived token for one task or one sandbox, such as for a browser. */
  createScopedToken(
    options: Options<pb.CreateScopedTokenRequest>,
  ): Promise<pb.CreateScopedTokenResponse> {
    const { signal, ...fields } = options;
    return this.#connection.call(rpc.createScopedToken, fields, signal);
  }

  /** A link that signs one browser in to the console, once. */
  createConsoleLink(
    options: Options<pb.CreateConsoleLinkRequest> = {},
  ): Promise<pb.CreateConsoleLinkResponse> {
    const { signal, ...fields } = options;
    return this.#connection.call(rpc.createConsoleLink, fields, signal);
  }

  async #store(source: Source, signal: AbortSignal | undefined): Promise<string> {
    return (await this.#connection.send(rpc.uploadArtifact, {}, source, signal)).artifactId;
  }

  /** A repeated request must name the first one's upload, which two labels lead back to. */
  #upload(folder: string, options: TaskOptions): Promise<Init<pb.RunTaskRequest>> {
    const { requestId, labels, signal } = options;
    return withWorkspace(folder, async (archive, digest) => {
      if (!requestId) return { workspace: { artifactId: await this.#store(archive, signal) } };
      const own = {
        [FOLDER_LABEL]: createHash("sha256")
          .update(requestId + digest)
          .digest("hex"),
      };
      const { value: earlier } = await this.tasks({ labels: own, signal }).next();
      const artifactId = earlier?.labels[UPLOAD_LABEL] || (await this.#store(archive, signal));
      return {
        workspace: { artifactId },
        labels: { ...labels, ...own, [UPLOAD_LABEL]: artifactId },
      };
    });
  }
}
