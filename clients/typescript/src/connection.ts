// Typed calls that outlast a restart of the service. They are only for what is safe to repeat.

import { setTimeout as sleep } from "node:timers/promises";
import { BinaryWriter, WireType } from "@bufbuild/protobuf/wire";
import type { Source } from "./content.js";
import { hasCode, hasReason, WorkcellError } from "./errors.js";
import { encode, registry, type Init } from "./messages.js";
import { findToken, type ClientOptions } from "./settings.js";
import { Transport } from "./transport.js";

const RECONNECT_SECONDS = 60;
// A service that has never answered is more likely missing than restarting.
const FIRST_CONTACT_MS = 2000;
const HEALTH_TIMEOUT_MS = 10_000;
const RETRY_PAUSE_MS = 100;
// Longer than gRPC tries to connect, so a call that lasted this long had reached the service.
const STEADY_MS = 30_000;
const RATE_LIMITED = "TENANT_REQUESTS_PER_SECOND";

export interface Method<Request, Reply> {
  name: string;
  requestType: { decode(bytes: Uint8Array): Request };
  responseType: { decode(bytes: Uint8Array): Reply };
}

type Signal = AbortSignal | undefined;
type Fields<Request> = Init<NoInfer<Request>>;

export class Connection {
  readonly #address: string;
  readonly #service: string;
  readonly #transport: Transport;
  readonly #reconnectMs: number;
  #hasAnswered = false;

  constructor(service: string, address: string, options: ClientOptions, tokenVariables: string[]) {
    this.#address = address;
    this.#service = service;
    this.#transport = new Transport(address, findToken(options, tokenVariables), options);
    this.#reconnectMs = (options.reconnectSeconds ?? RECONNECT_SECONDS) * 1000;
  }

  close(): void {
    this.#transport.close();
  }

  async call<Request, Reply>(
    method: Method<Request, Reply>,
    fields: Fields<Request>,
    signal: Signal,
  ): Promise<Reply> {
    const request = this.#encode(method, fields);
    const attempt = () => this.#transport.unary(this.#path(method), request, signal);
    return method.responseType.decode(await this.retry(attempt));
  }

  async *pages<Request extends { pageToken: string }, Reply extends { nextPageToken: string }>(
    method: Method<Request, Reply>,
    fields: Fields<Request>,
    signal: Signal,
  ): AsyncGenerator<Reply, void> {
    for (;;) {
      const page = await this.call(method, fields, signal);
      yield page;
      if (!page.nextPageToken) return;
      fields = { ...fields, pageToken: page.nextPageToken };
    }
  }

  /** Uploads `first`, and then each piece of `source` as a message's `data`. */
  async send<Request extends { data: Buffer }, Reply>(
    method: Method<Request, Reply>,
    first: Fields<Request>,
    source: Source,
    signal: Signal,
  ): Promise<Reply> {
    const attempt = () =>
      this.#transport.upload(this.#path(method), this.#requests(method, first, source()), signal);
    return method.responseType.decode(await this.retry(attempt));
  }

  /** Gives a stream's `data` to `consume`, which is called afresh if the stream breaks. */
  read<Request, T>(
    method: Method<Request, { data: Buffer }>,
    fields: Fields<Request>,
    consume: (pieces: AsyncIterable<Buffer>) => Promise<T>,
    signal: Signal,
  ): Promise<T> {
    return this.retry(() => consume(dataOf(this.replies(method, fields, signal))));
  }

  /** One streaming call with no retries, which is cancelled when the generator is closed. */
  async *replies<Request, Reply>(
    method: Method<Request, Reply>,
    fields: Fields<Request>,
    signal: Signal,
  ): AsyncGenerator<Reply, void> {
    const request = this.#encode(method, fields);
    await this.#checkService();
    for await (const reply of this.#transport.download(this.#path(method), request, signal)) {
      yield method.responseType.decode(reply);
    }
  }

  /** As `replies`, while it sends `first` and then each piece as a message's `data`. */
  async *exchange<Request extends { data: Buffer }>(
    method: Method<Request, { data: Buffer }>,
    first: Fields<Request>,
    pieces: AsyncIterable<Buffer>,
    signal: Signal,
  ): AsyncGenerator<Buffer, void> {
    const requests = this.#requests(method, first, pieces);
    await this.#checkService();
    for await (const reply of this.#transport.exchange(this.#path(method), requests, signal)) {
      yield method.responseType.decode(reply).data;
    }
  }

  async retry<T>(attempt: () => Promise<T>): Promise<T> {
    const outage = new Outage(this.#address, this.#reconnectMs);
    for (;;) {
      await this.#checkService();
      try {
        return await attempt();
      } catch (error) {
        await outage.wait(error);
      }
    }
  }

  /** Retries a stream. Each `attempt` must go on from where the last one broke. */
  async *resume<T>(attempt: () => AsyncIterable<T>): AsyncGenerator<T, void> {
    const outage = new Outage(this.#address, this.#reconnectMs);
    for (;;) {
      await this.#checkService();
      try {
        for await (const item of attempt()) {
          outage.end();
          yield item;
        }
        return;
      } catch (error) {
        await outage.wait(error);
      }
    }
  }

  /** It costs nothing once the service has answered. */
  async #checkService(): Promise<void> {
    if (this.#hasAnswered) return;
    const outage = new Outage(this.#address, Math.min(FIRST_CONTACT_MS, this.#reconnectMs));
    const writer = new BinaryWriter().tag(1, WireType.LengthDelimited).string(this.#service);
    const request = Buffer.from(writer.finish());
    while (!this.#hasAnswered) {
      try {
        const path = "/grpc.health.v1.Health/Check";
        await this.#transport.unary(path, request, undefined, HEALTH_TIMEOUT_MS);
        this.#hasAnswered = true;
      } catch (error) {
        if (hasCode(error, "NOT_FOUND", "UNIMPLEMENTED")) {
          const message = `${this.#address} is no ${this.#service}. Check the port.`;
          throw new WorkcellError("FAILED_PRECONDITION", "WRONG_SERVICE", message);
        }
        await outage.wait(error);
      }
    }
  }

  /** Checks `first` at once, so that a mistake in it is not taken for a failure of the stream. */
  #requests(method: { name: string }, first: object, pieces: AsyncIterable<Buffer>) {
    const start = this.#encode(method, first);
    const wrap = (data: Buffer) => this.#encode(method, { data });
    return (async function* () {
      yield start;
      for await (const data of pieces) yield wrap(data);
    })();
  }

  #encode(method: { name: string }, fields: object): Buffer {
    const { methods } = registry.getService(this.#service)!;
    return encode(methods.find((each) => each.name === method.name)!.input, fields);
  }

  #path(method: { name: string }): string {
    return `/${this.#service}/${method.name}`;
  }
}

/** Paces the repeats of one call, and throws once it has been failing for too long. */
class Outage {
  #since: number | undefined;
  #lastAttempt = performance.now();

  constructor(
    readonly address: string,
    readonly limitMs: number,
  ) {}

  end(): void {
    this.#since = undefined;
  }

  async wait(error: unknown): Promise<void> {
    if (!isOutage(error) && !hasReason(error, RATE_LIMITED)) throw error;
    const now = performance.now();
    if (this.#since === undefined || now - this.#lastAttempt > STEADY_MS) this.#since = now;
    if (now - this.#since >= this.limitMs) {
      if (!isOutage(error)) throw error;
      const message =
        `Can't reach Workcell at ${this.address}. Check the address, or start it with ` +
        `\`workcell serve\`. (${error.message})`;
      throw new WorkcellError("UNAVAILABLE", error.reason, message);
    }
    await sleep(RETRY_PAUSE_MS);
    this.#lastAttempt = performance.now();
  }
}

// gRPC reports some broken connections with these reasons, which the services never give.
function isOutage(error: unknown): error is WorkcellError {
  const reasons = ["UNKNOWN", "INTERNAL", "DEADLINE_EXCEEDED"];
  return hasCode(error, "UNAVAILABLE") || reasons.some((reason) => hasReason(error, reason));
}

async function* dataOf(replies: AsyncIterable<{ data: Buffer }>): AsyncGenerator<Buffer, void> {
  for await (const reply of replies) yield reply.data;
}

/** The items of all pages. */
export async function gather<Page, Item>(
  pages: AsyncIterable<Page>,
  itemsOf: (page: Page) => Item[],
): Promise<Item[]> {
  const found: Item[][] = [];
  for await (const page of pages) found.push(itemsOf(page));
  return found.flat();
}
