// The caller's bytes, blobs and streams, as what a call sends or fills.

import { randomUUID } from "node:crypto";
import { EventEmitter } from "node:events";
import { createReadStream } from "node:fs";
import { mkdtemp, realpath, rename, rm, stat, writeFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { dirname, join } from "node:path";
import { badRequest } from "./errors.js";

const CHUNK_BYTES = 512 * 1024;

/** Text, which is sent as UTF-8; bytes; a Blob or File; or any stream, such as of a local file. */
export type Content = string | Uint8Array | Blob | AsyncIterable<Uint8Array | string>;

/** Gives the same bytes from their start each time, so that an upload can be retried. */
export type Source = () => AsyncIterable<Buffer>;

export function inMemory(content: Content): Buffer | undefined {
  if (typeof content === "string") return Buffer.from(content);
  if (!ArrayBuffer.isView(content)) return undefined;
  return Buffer.from(content.buffer, content.byteOffset, content.byteLength);
}

/** Reads it once. */
export async function* piecesOf(content: Content): AsyncGenerator<Buffer, void> {
  const bytes = inMemory(content);
  if (bytes) {
    for (let start = 0; start < bytes.length; start += CHUNK_BYTES) {
      yield bytes.subarray(start, start + CHUNK_BYTES);
    }
    return;
  }
  const stream = content instanceof Blob ? content.stream() : content;
  if (!(Symbol.asyncIterator in Object(stream))) {
    throw badRequest("Give text, bytes, a Blob or a stream.");
  }
  for await (const part of stream as AsyncIterable<Content>) yield* piecesOf(part);
}

/** A Node stream that fails with no listener, as a missing file's does, would end the process. */
export function holdErrors(content: Content): void {
  if (content instanceof EventEmitter) content.on("error", () => {}); // Reading it still throws.
}

/** A stream can be read only once, so it is first copied to a temporary file. */
export async function withSource<T>(
  content: Content,
  use: (source: Source) => Promise<T>,
): Promise<T> {
  if (inMemory(content) || content instanceof Blob) return use(() => piecesOf(content));
  holdErrors(content);
  const folder = await mkdtemp(join(tmpdir(), "workcell-"));
  try {
    const path = join(folder, "upload");
    await writeFile(path, piecesOf(content));
    return await use(async function* () {
      yield* createReadStream(path, { highWaterMark: CHUNK_BYTES });
    });
  } finally {
    await rm(folder, { recursive: true, force: true });
  }
}

export async function joined(pieces: AsyncIterable<Buffer>): Promise<Buffer> {
  const received: Buffer[] = [];
  for await (const piece of pieces) received.push(piece);
  return Buffer.concat(received);
}

/** The file gets all of the pieces, or stays as it was. A link to it stays a link. */
export async function saveAs(given: string, pieces: AsyncIterable<Buffer>): Promise<void> {
  const old = await stat(given).catch(() => undefined);
  if (old && !old.isFile()) throw badRequest(`${given} is not a regular file. Name another.`);
  const path = old ? await realpath(given) : given;
  const draft = join(dirname(path), `.workcell-${randomUUID()}`);
  try {
    await writeFile(draft, pieces, { flag: "wx", mode: old?.mode });
    await rename(draft, path);
  } finally {
    await rm(draft, { force: true });
  }
}
