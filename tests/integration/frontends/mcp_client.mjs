// Runs a task through MCP's official TypeScript client, with every option at its default.
//   node mcp_client.mjs URL GOAL

import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StreamableHTTPClientTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";

const [url, goal] = process.argv.slice(2);
const headers = { authorization: `Bearer ${process.env.WORKCELL_TOKEN}` };
const client = new Client({ name: "test", version: "1" });
await client.connect(new StreamableHTTPClientTransport(new URL(url), { requestInit: { headers } }));

const use = async (name, given) =>
  (await client.callTool({ name, arguments: given })).structuredContent;

const [first, command] = await Promise.all([
  use("run_task", { goal }),
  use("run_command", { command: "echo begun; sleep 600" }),
]);
const last = await use("get_task", { task_id: first.task_id });
console.log(JSON.stringify({ first, last, command }));
await client.close();
