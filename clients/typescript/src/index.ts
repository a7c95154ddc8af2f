// Workcell: a coding agent and a command sandbox. This file lists all that is public.

export { Client, type Answer, type TaskOptions, type WatchOptions } from "./client.js";
export { SandboxClient, type CreateOptions, type ThrowawayOptions } from "./sandbox-client.js";
export { tool, type Tool, type ToolContext, type ToolDefinition } from "./tools.js";
export { WorkcellError, type ErrorCode } from "./errors.js";

export type { Cell } from "./cells.js";
export type { Command, Completed, Process } from "./commands.js";
export type { Content } from "./content.js";
export type { CallOptions, DurationInit, Init } from "./messages.js";
export type { ForwardedPort, ForwardOptions } from "./ports.js";
export type { CodeOptions, ExecOptions, Sandbox } from "./sandbox.js";
export type { ClientOptions, TlsOptions } from "./settings.js";

// The types of the services' messages, such as `agent.Event` and `sandbox.Exit`.
export type * as agent from "./gen/agent.js";
export type * as sandbox from "./gen/sandbox.js";
