// A cell of code: its events, and what they add up to.

import type { Connection } from "./connection.js";
import * as pb from "./gen/sandbox.js";
import type { Init } from "./messages.js";

const rpc = pb.SandboxServiceDefinition.methods;

export interface Cell {
  stdout: string;
  stderr: string;
  /** The value of its last expression, as the kernel prints it. */
  text: string | undefined;
  /** The PNG images that it displayed, such as plots. */
  images: Buffer[];
  /** Its value and all that it displayed, each by MIME type. */
  results: pb.CodeResult[];
  error: pb.CodeError | undefined;
  /** Why the variables of earlier cells were gone when this one began; empty if they were not. */
  stateLost: string;
}

/** Yields each event once, however often it must attach again. */
export async function* cellEvents(
  connection: Connection,
  request: Init<pb.RunCodeRequest>,
  signal: AbortSignal | undefined,
): AsyncGenerator<pb.RunCodeResponse, void> {
  let offset = request.offset ?? 0;
  const attempt = () => connection.replies(rpc.runCode, { ...request, offset }, signal);
  for await (const event of connection.resume(attempt)) {
    offset += 1;
    yield event;
  }
}

export async function collectCell(events: AsyncIterable<pb.RunCodeResponse>): Promise<Cell> {
  const received: pb.RunCodeResponse[] = [];
  for await (const event of events) received.push(event);
  const results = received.flatMap((event) => event.result ?? []);
  const images = results.flatMap((result) => result.data["image/png"] ?? []);
  return {
    stdout: received.map((event) => event.stdout).join(""),
    stderr: received.map((event) => event.stderr).join(""),
    text: results.find((result) => result.isValue)?.data["text/plain"],
    images: images.map((image) => Buffer.from(image, "base64")),
    results,
    error: received.find((event) => event.error)?.error,
    stateLost: received.map((event) => event.stateLost?.message).join(""),
  };
}
