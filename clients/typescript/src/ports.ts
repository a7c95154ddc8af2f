// A local port whose connections go to a server in a sandbox.

import { once } from "node:events";
import { createServer, type AddressInfo, type Socket } from "node:net";
import { pipeline } from "node:stream/promises";
import type { Connection } from "./connection.js";
import { WorkcellError } from "./errors.js";
import * as pb from "./gen/sandbox.js";

const rpc = pb.SandboxServiceDefinition.methods;

const MAX_PORT = 65535;

export interface ForwardOptions {
  /** Any free one if unset. */
  localPort?: number | undefined;
  /** Told why a connection was closed, such as that nothing listens in the sandbox. */
  onError?: ((error: WorkcellError) => void) | undefined;
}

export interface ForwardedPort extends AsyncDisposable {
  /** On 127.0.0.1. */
  port: number;
  /** Also ends the open connections. */
  close(): Promise<void>;
}

export async function forward(
  connection: Connection,
  sandboxId: string,
  port: number,
  { localPort = 0, onError }: ForwardOptions,
): Promise<ForwardedPort> {
  if (!Number.isInteger(port) || port < 1 || port > MAX_PORT) {
    const message = `A port is a number from 1 to ${MAX_PORT}.`;
    throw new WorkcellError("INVALID_ARGUMENT", "BAD_PORT", message);
  }
  const sockets = new Set<Socket>();
  // A TCP connection can't resume, so an outage closes it.
  const server = createServer({ allowHalfOpen: true }, (socket) => {
    const closed = new AbortController();
    sockets.add(socket);
    socket.on("close", () => {
      sockets.delete(socket);
      closed.abort();
    });
    // The end of what it sends must not close it, since the answer may still be on its way.
    const sent = socket.iterator({ destroyOnReturn: false }) as AsyncIterable<Buffer>;
    const replies = connection.exchange(rpc.forwardPort, { sandboxId, port }, sent, closed.signal);
    pipeline(replies, socket).then(
      () => socket.destroySoon(),
      (error: unknown) => error instanceof WorkcellError && onError?.(error),
    );
  });
  await once(server.listen(localPort, "127.0.0.1"), "listening");
  const close = async () => {
    for (const socket of sockets) socket.destroy();
    await new Promise((resolve) => server.close(resolve));
  };
  return { port: (server.address() as AddressInfo).port, close, [Symbol.asyncDispose]: close };
}
