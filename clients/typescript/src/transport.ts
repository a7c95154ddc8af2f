// One try of a gRPC call, as a promise or a generator of bytes. Nothing else knows grpc-js's calls.

import { once, type EventEmitter } from "node:events";
import * as grpc from "@grpc/grpc-js";
import { fromStatus, WorkcellError } from "./errors.js";
import { findCredentials, findServerName, findTenant, type ClientOptions } from "./settings.js";

const CHANNEL_OPTIONS = {
  // gRPC's own back-off grows to two minutes, long after a restarted service is back.
  "grpc.initial_reconnect_backoff_ms": 100,
  "grpc.max_reconnect_backoff_ms": 500,
  // Pings notice a peer that vanished under a quiet stream.
  "grpc.keepalive_time_ms": 20_000,
  "grpc.enable_http_proxy": 0,
  "grpc.use_local_subchannel_pool": 1,
};

type Signal = AbortSignal | undefined;

const same = (bytes: Buffer) => bytes;

export class Transport {
  readonly #client: grpc.Client;
  readonly #token: string;
  readonly #tenant: string | undefined;
  readonly #calls = new Set<grpc.Call>();
  #isClosed = false;

  constructor(address: string, token: string, options: ClientOptions) {
    const serverName = findServerName(options);
    this.#token = token;
    this.#tenant = findTenant(options);
    this.#client = new grpc.Client(address, findCredentials(address, options), {
      ...CHANNEL_OPTIONS,
      ...(serverName && { "grpc.ssl_target_name_override": serverName }),
    });
  }

  close(): void {
    this.#isClosed = true;
    for (const call of this.#calls) call.cancel();
    this.#client.close();
  }

  unary(path: string, request: Buffer, signal: Signal, timeoutMs = Infinity): Promise<Buffer> {
    return new Promise((resolve, reject) => {
      const options = { deadline: Date.now() + timeoutMs };
      const done: grpc.requestCallback<Buffer> = (error, reply) =>
        error ? reject(this.#failure(error, signal)) : resolve(reply!);
      this.#start(signal, (metadata) =>
        this.#client.makeUnaryRequest(path, same, same, request, metadata, options, done),
      );
    });
  }

  /** If `requests` throws, the call is cancelled, so the service keeps nothing of it. */
  upload(path: string, requests: AsyncIterable<Buffer>, signal: Signal): Promise<Buffer> {
    return new Promise((resolve, reject) => {
      const done: grpc.requestCallback<Buffer> = (error, reply) =>
        error ? reject(this.#failure(error, signal)) : resolve(reply!);
      const call = this.#start(signal, (metadata) =>
        this.#client.makeClientStreamRequest(path, same, same, metadata, done),
      );
      writeAll(call, requests, reject);
    });
  }

  async *download(path: string, request: Buffer, signal: Signal): AsyncGenerator<Buffer, void> {
    const call = this.#start(signal, (metadata) => {
      // Empty replies then keep a proxy from closing a quiet stream.
      metadata.set("workcell-heartbeats", "true");
      return this.#client.makeServerStreamRequest(path, same, same, request, metadata);
    });
    yield* this.#replies(call, signal);
  }

  async *exchange(
    path: string,
    requests: AsyncIterable<Buffer>,
    signal: Signal,
  ): AsyncGenerator<Buffer, void> {
    const call = this.#start(signal, (metadata) =>
      this.#client.makeBidiStreamRequest(path, same, same, metadata),
    );
    writeAll(call, requests, () => {});
    yield* this.#replies(call, signal);
  }

  #start<Call extends grpc.Call>(signal: Signal, begin: (metadata: grpc.Metadata) => Call): Call {
    signal?.throwIfAborted();
    if (this.#isClosed) throw closed();
    const metadata = new grpc.Metadata();
    metadata.set("authorization", `Bearer ${this.#token}`);
    if (this.#tenant) metadata.set("workcell-tenant", this.#tenant);
    const call = begin(metadata);
    const cancel = () => call.cancel();
    this.#calls.add(call);
    signal?.addEventListener("abort", cancel);
    // A cancelled call reports one after its reader has left.
    (call as EventEmitter).on("error", () => {});
    call.on("status", () => {
      this.#calls.delete(call);
      signal?.removeEventListener("abort", cancel);
    });
    return call;
  }

  async *#replies(
    call: grpc.Call & AsyncIterable<Buffer>,
    signal: Signal,
  ): AsyncGenerator<Buffer, void> {
    try {
      for await (const reply of call) if (reply.length) yield reply;
    } catch (error) {
      throw this.#failure(error as grpc.ServiceError, signal);
    } finally {
      call.cancel();
    }
  }

  #failure(error: grpc.ServiceError, signal: Signal): Error {
    if (signal?.aborted) return signal.reason as Error;
    return this.#isClosed ? closed() : fromStatus(error);
  }
}

function closed(): WorkcellError {
  return new WorkcellError("CANCELLED", "CLIENT_CLOSED", "The client has been closed.");
}

/** Stops when the call ends, as it does early if the service refuses it. */
function writeAll(
  call: grpc.ClientWritableStream<Buffer>,
  requests: AsyncIterable<Buffer>,
  onFailure: (error: unknown) => void,
): void {
  const ended = new AbortController();
  call.on("status", () => ended.abort());
  const write = async () => {
    for await (const request of requests) {
      if (ended.signal.aborted) return;
      if (!call.write(request)) await once(call, "drain", { signal: ended.signal });
    }
    call.end();
  };
  write().catch((error: unknown) => {
    if (!ended.signal.aborted) onFailure(error);
    call.cancel();
  });
}
