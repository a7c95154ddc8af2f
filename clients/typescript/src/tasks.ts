// Following a task: its events, each once and whole, and the answers to its calls of client tools.

import type { Connection } from "./connection.js";
import { joined } from "./content.js";
import { hasCode, WorkcellError } from "./errors.js";
import * as pb from "./gen/agent.js";
import { encodeJson, type Init } from "./messages.js";
import type { Tool } from "./tools.js";

const rpc = pb.AgentServiceDefinition.methods;

const MAX_TOOL_ERROR_CHARACTERS = 4000;

type Signal = AbortSignal | undefined;
type Answer = { output: string } | { error: string };
/** A task to start, or one to watch. */
type Start =
  { run: Init<pb.RunTaskRequest> } | { taskId: string; afterSequence: number; recap: boolean };

export class Tasks {
  readonly #connection: Connection;
  // Kept until the service has the answer, so that no second watcher calls the function again.
  readonly #answers = new Map<string, Promise<Answer | undefined>>();

  constructor(connection: Connection) {
    this.#connection = connection;
  }

  async get(taskId: string, signal: Signal): Promise<pb.Task> {
    const task = await this.#task(taskId, signal);
    if (task.clippedArtifactId && task.result) {
      task.result = (await this.#stored(task.clippedArtifactId, signal)).finished?.result;
      task.clippedArtifactId = "";
    }
    await this.#fetchPatches(task.result, signal);
    return task;
  }

  async *follow(
    start: Start,
    tools: readonly Tool[],
    signal: Signal,
  ): AsyncGenerator<pb.Event, void> {
    for await (const received of this.#events(start, signal)) {
      const clipped = received.clippedArtifactId;
      const event = clipped ? await this.#stored(clipped, signal) : received;
      await this.#fetchPatches(event.finished?.result, signal);
      yield event;
      const needed = event.inputNeeded;
      const tool = tools.find(({ name }) => name === needed?.name);
      if (tool && needed?.kind === "INPUT_KIND_CLIENT_TOOL") {
        signal?.throwIfAborted();
        await this.#serve(event.taskId, needed, tool);
      }
    }
  }

  readArtifact(artifactId: string, signal: Signal): Promise<Buffer> {
    return this.#connection.read(rpc.readArtifact, { artifactId }, joined, signal);
  }

  /** Until an event names the task, RunTask is repeated, which its requestId makes safe. */
  #events(start: Start, signal: Signal): AsyncGenerator<pb.Event, void> {
    const connection = this.#connection;
    const taskOf = (taskId: string) => this.#task(taskId, signal);
    return connection.resume(async function* () {
      const replies =
        "run" in start
          ? connection.replies(rpc.runTask, start.run, signal)
          : connection.replies(rpc.watchTask, start, signal);
      for await (const { event } of replies) {
        if (!event) continue;
        const recap: boolean = "recap" in start && start.recap;
        if (event.sequence) start = { taskId: event.taskId, afterSequence: event.sequence, recap };
        yield event;
        if (event.finished) return;
      }
      if ("taskId" in start) {
        const task = await taskOf(start.taskId);
        if (task.result && task.lastSequence <= start.afterSequence) return;
      }
      throw new WorkcellError("UNAVAILABLE", "UNAVAILABLE", "The stream ended before its task.");
    });
  }

  async #task(taskId: string, signal: Signal): Promise<pb.Task> {
    return (await this.#connection.call(rpc.getTask, { taskId }, signal)).task!;
  }

  /** The whole of an event that did not fit in a reply. */
  async #stored(artifactId: string, signal: Signal): Promise<pb.Event> {
    const json = (await this.readArtifact(artifactId, signal)).toString();
    return pb.Event.decode(encodeJson("workcell.agent.v1.Event", json));
  }

  async #fetchPatches(result: pb.Result | undefined, signal: Signal): Promise<void> {
    for (const patch of [result?.patch, result?.turnPatch]) {
      if (patch?.artifactId) patch.diff ??= await this.readArtifact(patch.artifactId, signal);
    }
  }

  async #serve(taskId: string, needed: pb.InputNeeded, tool: Tool): Promise<void> {
    const key = JSON.stringify([taskId, needed.callId]);
    if (!this.#answers.has(key)) this.#answers.set(key, this.#callIfDue(taskId, needed, tool));
    const answer = await this.#answers.get(key)!.catch((error: unknown) => {
      this.#answers.delete(key); // The function has not run.
      throw error;
    });
    // With no signal: the function has run, and only its answer keeps it from running again.
    const send = (given: Answer) =>
      this.#connection.call(
        rpc.answerToolCall,
        { taskId, callId: needed.callId, ...given },
        undefined,
      );
    try {
      if (answer) {
        await send(answer).catch((error: unknown) => {
          if (!hasCode(error, "INVALID_ARGUMENT", "RESOURCE_EXHAUSTED")) throw error;
          return send({ error: `The tool ran, but its output was refused: ${error.message}` });
        });
      }
    } catch (error) {
      // Meanwhile the call may have expired, or its task ended.
      if (!hasCode(error, "ALREADY_EXISTS", "FAILED_PRECONDITION")) throw error;
    }
    this.#answers.delete(key);
  }

  async #callIfDue(taskId: string, needed: pb.InputNeeded, tool: Tool) {
    const { callId, input = {} } = needed;
    // A replayed stream also has the calls that were answered long ago.
    const { pendingInputs } = await this.#task(taskId, undefined);
    if (!pendingInputs.some((each) => each.callId === callId)) return undefined;
    const required: Record<string, string> = {};
    for (const [name, { output, clipped, artifactId }] of Object.entries(needed.requiredResults)) {
      const whole = clipped && artifactId ? await this.readArtifact(artifactId, undefined) : output;
      required[name] = whole.toString();
    }
    try {
      return { output: await tool.call(input, { taskId, callId, required }) };
    } catch (error) {
      return { error: String(error).slice(0, MAX_TOOL_ERROR_CHARACTERS) || "Error" };
    }
  }
}
