// The one error class, and its form on the wire.

import { BinaryReader } from "@bufbuild/protobuf/wire";
import { status, type ServiceError } from "@grpc/grpc-js";

/** One of gRPC's status codes, such as `NOT_FOUND`. */
export type ErrorCode = keyof typeof status;

/** `reason` is a stable name to branch on, and `message` says what to do. */
export class WorkcellError extends Error {
  override readonly name = "WorkcellError";

  constructor(
    readonly code: ErrorCode,
    readonly reason: string,
    message: string,
  ) {
    super(message);
  }
}

export function badRequest(message: string): WorkcellError {
  return new WorkcellError("INVALID_ARGUMENT", "BAD_REQUEST", message);
}

export function misconfigured(message: string): WorkcellError {
  return new WorkcellError("FAILED_PRECONDITION", "CONFIGURATION", message);
}

export function hasReason(error: unknown, reason: string): boolean {
  return error instanceof WorkcellError && error.reason === reason;
}

export function hasCode(error: unknown, ...codes: ErrorCode[]): error is WorkcellError {
  return error instanceof WorkcellError && codes.includes(error.code);
}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}

/** The reason is the code's name where the error came from gRPC itself. */
export function fromStatus(error: ServiceError): WorkcellError {
  const code = status[error.code] as ErrorCode;
  const [details] = error.metadata.get("grpc-status-details-bin");
  // google.rpc.Status.details, then Any.value, then ErrorInfo.reason.
  const reason = [3, 2, 1].reduce(bytesOfField, Buffer.from(details ?? "")).toString();
  // A call is cancelled when its server stops under it.
  const kind = code === "CANCELLED" ? "UNAVAILABLE" : code;
  return new WorkcellError(kind, reason || code, error.details || code);
}

function bytesOfField(message: Buffer, wanted: number): Buffer {
  for (const reader = new BinaryReader(message); reader.pos < reader.len;) {
    const [number, wireType] = reader.tag();
    if (number === wanted) return Buffer.from(reader.bytes());
    reader.skip(wireType);
  }
  return Buffer.alloc(0);
}
