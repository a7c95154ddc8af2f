// Functions as tools that run in the caller's process.

import type { StandardJSONSchemaV1, StandardSchemaV1 } from "@standard-schema/spec";
import { messageOf, WorkcellError } from "./errors.js";
import type * as pb from "./gen/agent.js";
import type { Init } from "./messages.js";

/** A schema of Zod 4.2, ArkType or any other library that can state itself as a JSON Schema. */
export type TypedSchema<Input> = StandardSchemaV1<unknown, Input> &
  StandardJSONSchemaV1<unknown, Input>;

export interface ToolContext {
  taskId: string;
  /** The same each time that this call is served, so it suits an idempotency key. */
  callId: string;
  /** The latest output of each tool in `requires`, by name. */
  required: Record<string, string>;
}

export interface ToolDefinition<Input> {
  /** A letter, then letters, digits, `_` and `-`. */
  name: string;
  /** Tells the model what the tool does and when to use it. */
  description: string;
  /** A typed schema, or a plain JSON Schema, for an object. The tool takes nothing if unset. */
  input?: TypedSchema<Input> | { type: "object"; "~standard"?: never; [keyword: string]: unknown };
  /** Tools that must have succeeded before the model may call this one. */
  requires?: readonly (string | Tool)[];
  /** The tool changes nothing, so the modes that may only read offer it too. */
  readOnly?: boolean;
  /** A string goes to the model as it is, any other value as JSON, and an exception as an error. */
  run(input: Input, context: ToolContext): unknown;
}

export interface Tool {
  readonly name: string;
  readonly declaration: Init<pb.ClientTool>;
  call(input: unknown, context: ToolContext): Promise<string>;
}

export function tool<Input = Record<string, unknown>>(definition: ToolDefinition<Input>): Tool {
  const { name, description, input, requires = [], readOnly } = definition;
  const typed = input?.["~standard"];
  let inputSchema: object = input ?? { type: "object", additionalProperties: false };
  try {
    if (typed && !typed.jsonSchema) throw new Error("its schema's library gives no JSON Schema");
    if (typed) inputSchema = typed.jsonSchema.input({ target: "draft-2020-12" });
  } catch (error) {
    const message = `${name} can't be a tool: ${messageOf(error)}.`;
    throw new WorkcellError("INVALID_ARGUMENT", "BAD_TOOL", message);
  }
  const names = requires.map((each) => (typeof each === "string" ? each : each.name));
  return {
    name,
    declaration: { name, description, inputSchema, requires: names, readOnly },
    async call(given, context) {
      // The service has checked it against the JSON Schema, which lacks defaults and refinements.
      const parsed = (await typed?.validate(given)) ?? { value: given as Input };
      if (parsed.issues) throw new TypeError(parsed.issues.map(describe).join("; "));
      const result = await definition.run(parsed.value, context);
      return typeof result === "string" ? result : JSON.stringify(result ?? null, withBigInts);
    },
  };
}

function describe({ path = [], message }: StandardSchemaV1.Issue): string {
  const keys = path.map((part) => String(typeof part === "object" ? part.key : part));
  return keys.length ? `${keys.join(".")}: ${message}` : message;
}

function withBigInts(_: string, value: unknown): unknown {
  return typeof value === "bigint" ? value.toString() : value;
}
