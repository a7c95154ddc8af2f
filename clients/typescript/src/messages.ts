// Requests from plain objects. Each is checked against the protos, so that a misspelt field, such
// as `cheks`, is an error also where no compiler has looked.

import {
  createFileRegistry,
  fromBinary,
  fromJson,
  fromJsonString,
  ScalarType,
  toBinary,
  type DescField,
  type DescMessage,
  type JsonValue,
} from "@bufbuild/protobuf";
import { reflect, type ReflectMessage } from "@bufbuild/protobuf/reflect";
import { durationFromMs, FileDescriptorSetSchema, timestampFromDate } from "@bufbuild/protobuf/wkt";
import { badRequest, messageOf } from "./errors.js";
import { descriptors } from "./gen/descriptors.js";
import type { Duration } from "./gen/google/protobuf/duration.js";

const UNIT_MS = { ms: 1, s: 1000, m: 60_000, h: 3_600_000, d: 86_400_000 };

/** A length of time, such as `"500ms"`, `"30s"` or `"2h"`. */
export type DurationInit = `${number}${keyof typeof UNIT_MS}` | Partial<Duration>;

/** A message as a caller writes it: every field is optional, and bytes may be text. */
export type Init<Message> = {
  [Field in keyof Message]?: ValueInit<NonNullable<Message[Field]>> | undefined;
};

type ValueInit<Value> = Value extends Uint8Array
  ? Uint8Array | string
  : Value extends Date
    ? Date
    : Value extends Duration
      ? DurationInit
      : Value extends (infer Item)[]
        ? readonly ValueInit<Item>[]
        : Value extends object
          ? Init<Value>
          : Value;

/** What every call takes, besides the fields of its request. */
export interface CallOptions {
  /** Ends the call, which then throws the signal's reason. */
  signal?: AbortSignal | undefined;
}

/** The fields of a request, without those that a method sets itself. */
export type Options<Request, Set extends keyof Request = never> = Init<Omit<Request, Set>> &
  CallOptions;

export const registry = createFileRegistry(
  fromBinary(FileDescriptorSetSchema, Buffer.from(descriptors, "base64")),
);

export function encode(type: DescMessage, fields: object): Buffer {
  return Buffer.from(toBinary(type, messageFrom(type, fields, type.name).message));
}

/** From protobuf's JSON form to its binary one. */
export function encodeJson(typeName: string, json: string): Uint8Array {
  const type = registry.getMessage(typeName)!;
  return toBinary(type, fromJsonString(type, json, { ignoreUnknownFields: true }));
}

function messageFrom(type: DescMessage, given: unknown, path: string): ReflectMessage {
  if (type.typeName === "google.protobuf.Duration" && !isPlainObject(given)) {
    const [, amount, unit] = /^(\d+(?:\.\d+)?)(ms|s|m|h|d)$/.exec(String(given)) ?? [];
    if (!unit) throw badRequest(`${path} takes a length of time with its unit, such as "30s".`);
    const ms = Number(amount) * UNIT_MS[unit as keyof typeof UNIT_MS];
    return reflect(type, durationFromMs(Math.ceil(ms)));
  }
  if (type.typeName === "google.protobuf.Timestamp") {
    if (!(given instanceof Date)) throw badRequest(`${path} takes a Date.`);
    return checked(path, () => reflect(type, timestampFromDate(given)));
  }
  if (!isPlainObject(given)) throw badRequest(`${path} takes a plain object.`);
  if (type.typeName === "google.protobuf.Struct") {
    const json = () => JSON.parse(JSON.stringify(given)) as JsonValue;
    return checked(path, () => reflect(type, fromJson(type, json())));
  }
  const message = reflect(type);
  for (const [name, value] of Object.entries(given)) {
    const field = type.fields.find((each) => each.jsonName === name);
    if (!field) throw badRequest(`${path} has no field ${JSON.stringify(name)}.`);
    if (value === undefined || value === null) continue;
    const other = field.oneof && message.oneofCase(field.oneof);
    if (other) throw badRequest(`${path} takes ${other.jsonName} or ${name}, not both.`);
    setField(message, field, value, `${path}.${name}`);
  }
  return message;
}

function setField(message: ReflectMessage, field: DescField, value: unknown, path: string): void {
  if (field.fieldKind === "list") {
    if (!Array.isArray(value)) throw badRequest(`${path} takes an array.`);
    const items = value.map((item) => valueFrom(field, item, path));
    checked(path, () => items.forEach((item) => message.get(field).add(item)));
  } else if (field.fieldKind === "map") {
    if (!isPlainObject(value)) throw badRequest(`${path} takes a plain object.`);
    for (const [key, given] of Object.entries(value)) {
      if (given === undefined) continue;
      const item = valueFrom(field, given, path);
      checked(path, () => message.get(field).set(key, item));
    }
  } else {
    const item = valueFrom(field, value, path);
    checked(path, () => message.set(field, item));
  }
}

function valueFrom(field: DescField, value: unknown, path: string): unknown {
  if (field.message) return messageFrom(field.message, value, path);
  if (field.enum) {
    const { values } = field.enum;
    const found = values.find((each) => each.name === value);
    if (found) return found.number;
    throw badRequest(`${path} takes one of ${values.map((each) => each.name).join(", ")}.`);
  }
  if (typeof value !== "string") return value;
  if (field.scalar === ScalarType.BYTES) return Buffer.from(value);
  // Half of a surrogate pair, as `slice` can leave, becomes U+FFFD.
  return field.scalar === ScalarType.STRING ? Buffer.from(value).toString() : value;
}

function checked<T>(path: string, action: () => T): T {
  try {
    return action();
  } catch (error) {
    throw badRequest(`${path} is not valid: ${messageOf(error)}.`);
  }
}

// Not by its prototype, which differs in a test runner's own realm.
function isPlainObject(value: unknown): value is Record<string, unknown> {
  return Object.prototype.toString.call(value) === "[object Object]";
}
