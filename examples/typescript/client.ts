// Runs a task on Workcell: streams its events, resumes if the connection drops, and serves a tool.
//
//   npm install && npm run build
//   WORKCELL_TOKEN=... npm start -- 127.0.0.1:50051 "Write the price of a widget to price.txt"

import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import { credentials, Metadata, status, type ServiceError } from "@grpc/grpc-js";
import { AgentServiceClient, AnswerToolCallRequest } from "./gen/workcell/agent/v1/agent.js";
import { type Event, InputKind, type InputNeeded } from "./gen/workcell/agent/v1/event.js";
import { RunTaskRequest } from "./gen/workcell/agent/v1/request.js";
import { TaskStatus } from "./gen/workcell/agent/v1/result.js";

const MAX_FAILURES_IN_A_ROW = 60;
const RETRY_PAUSE_MS = 500;
// A service that stops under a call cancels it.
const DROPPED = [status.UNAVAILABLE, status.CANCELLED];

const [address, goal] = process.argv.slice(2);
if (!address || !goal) {
  console.error("usage: WORKCELL_TOKEN=... npm start -- ADDRESS GOAL");
  process.exit(2);
}
// Off loopback, use credentials.createSsl().
const client = new AgentServiceClient(address, credentials.createInsecure(), {
  "grpc.max_reconnect_backoff_ms": 1000,
  "grpc.keepalive_time_ms": 20_000, // notices a peer that vanished under a quiet stream
});
const metadata = new Metadata();
metadata.set("authorization", `Bearer ${process.env.WORKCELL_TOKEN}`);

const PRICES = new Map([["widget", "4.20 EUR"]]);
const priceOf = {
  name: "price_of",
  description: "The price of a product in our catalogue.",
  inputSchema: {
    type: "object",
    properties: { product: { type: "string" } },
    required: ["product"],
  },
  readOnly: true,
};

/** Paces the repeats of a call whose connection dropped, and throws any other error. */
async function pause(error: unknown, failures: number): Promise<void> {
  if (!DROPPED.includes((error as ServiceError).code) || failures > MAX_FAILURES_IN_A_ROW) {
    throw error;
  }
  await sleep(RETRY_PAUSE_MS);
}

/** Every stored event once and in order, however often the connection drops. */
async function* events(request: RunTaskRequest): AsyncGenerator<Event> {
  let taskId = "";
  let afterSequence = 0;
  for (let failures = 1; ; failures++) {
    // Until an event names the task, the start is repeated, which its requestId makes safe.
    const stream = taskId
      ? client.watchTask({ taskId, afterSequence }, metadata)
      : client.runTask(request, metadata);
    try {
      for await (const { event } of stream as AsyncIterable<{ event: Event }>) {
        failures = 1;
        if (event.sequence) [taskId, afterSequence] = [event.taskId, event.sequence];
        yield event;
      }
      return;
    } catch (error) {
      await pause(error, failures);
      console.log(`connection lost; resuming after event ${afterSequence}`);
    }
  }
}

/** The same answer is safe to send again, so the tool itself runs only once. */
async function serve(taskId: string, { callId, input }: InputNeeded): Promise<void> {
  const price = PRICES.get(input?.product);
  const answer = price ? { output: price } : { error: "There is no such product." };
  const request = AnswerToolCallRequest.create({ taskId, callId, ...answer });
  for (let failures = 1; ; failures++) {
    const error = await new Promise<ServiceError | null>((resolve) =>
      client.answerToolCall(request, metadata, resolve),
    );
    // Meanwhile the call may have expired, or its task ended.
    if (!error || [status.ALREADY_EXISTS, status.FAILED_PRECONDITION].includes(error.code)) return;
    await pause(error, failures);
  }
}

// JSON keeps a model's escape sequences from driving the terminal.
const show = (label: string, value: unknown) => console.log(label, JSON.stringify(value));

try {
  const request = { requestId: randomUUID(), goal, clientTools: [priceOf] };
  for await (const event of events(RunTaskRequest.fromPartial(request))) {
    const { sequence, toolCall, toolResult, inputNeeded, finished } = event;
    if (toolCall) show(`${sequence} call`, toolCall.name);
    if (toolResult) show(`${sequence} result`, toolResult.output || toolResult.error);
    if (inputNeeded?.kind === InputKind.INPUT_KIND_CLIENT_TOOL) {
      await serve(event.taskId, inputNeeded);
    }
    if (finished?.result?.status === TaskStatus.TASK_STATUS_SUCCEEDED) {
      show("answer", finished.result.output);
      show("changed", finished.result.patch?.changedFiles);
    } else if (finished) {
      show("failed", finished.result?.error);
      process.exitCode = 1;
    }
  }
} catch (error) {
  console.error(`error: ${(error as Error).message}`);
  process.exitCode = 2;
} finally {
  client.close();
}
