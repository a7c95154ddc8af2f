// A client's token and TLS files: its options, and else the variables that the services read too.

import { readFileSync } from "node:fs";
import { isIPv4 } from "node:net";
import { homedir } from "node:os";
import { join } from "node:path";
import { credentials, type ChannelCredentials } from "@grpc/grpc-js";
import { messageOf, misconfigured } from "./errors.js";

export interface ClientOptions {
  /** WORKCELL_TOKEN if unset, and else the token in the data folder. */
  token?: string | undefined;
  /** The tenant that the operator's token acts for. */
  tenant?: string | undefined;
  /** Goes without TLS, also to another machine. */
  plaintext?: boolean | undefined;
  /** Each is read from the file in WORKCELL_TLS_CA, WORKCELL_TLS_CERT or WORKCELL_TLS_KEY if unset. */
  tls?: TlsOptions | undefined;
  /** For how long calls and streams outlast an outage; 60 if unset. */
  reconnectSeconds?: number | undefined;
}

export interface TlsOptions {
  /** The authority of the service's certificate, as PEM. */
  ca?: string | Uint8Array | undefined;
  /** This client's certificate, for a service that asks for one. */
  cert?: string | Uint8Array | undefined;
  key?: string | Uint8Array | undefined;
  /** The name in the service's certificate, if it is not the address; WORKCELL_TLS_SERVER_NAME. */
  serverName?: string | undefined;
}

/** `variables` are tried in order. */
export function findToken(options: ClientOptions, variables: string[]): string {
  const token =
    options.token ||
    variables.reduce((found, name) => found || setting(name), "") ||
    readText(join(dataFolder(), "token"), "No token is given. Set WORKCELL_TOKEN.");
  if (!/^[ -~]+$/.test(token)) {
    throw misconfigured("The token is not plain ASCII on one line. Copy it again.");
  }
  return token;
}

/** TLS if a CA is set or the address is another machine's, unless told `plaintext`. */
export function findCredentials(address: string, options: ClientOptions): ChannelCredentials {
  if (options.plaintext) return credentials.createInsecure();
  const pem = (name: "ca" | "cert" | "key") => {
    const variable = `WORKCELL_TLS_${name.toUpperCase()}`;
    const path = process.env[variable];
    const content = options.tls?.[name] ?? (path && readText(path, `Check ${variable}.`));
    return content ? Buffer.from(content) : null;
  };
  const ca = pem("ca");
  if (isLocal(address) && !ca && !options.tls) return credentials.createInsecure();
  const [key, cert] = [pem("key"), pem("cert")];
  try {
    return credentials.createSsl(ca, key, cert);
  } catch (error) {
    throw misconfigured(`Can't use the TLS files: ${messageOf(error)}`);
  }
}

export function findTenant({ tenant }: ClientOptions): string | undefined {
  if (tenant && !/^[a-z0-9][a-z0-9_-]{0,62}$/.test(tenant)) {
    throw misconfigured("A tenant's name has only lower-case letters, digits, - and _.");
  }
  return tenant;
}

export function findServerName(options: ClientOptions): string {
  return options.tls?.serverName ?? setting("WORKCELL_TLS_SERVER_NAME");
}

function isLocal(address: string): boolean {
  const host = address.replace(/:\d+$/, "");
  const isLoopback = isIPv4(host) ? host.startsWith("127.") : ["localhost", "[::1]"].includes(host);
  return isLoopback || address.startsWith("unix:");
}

function setting(name: string): string {
  const file = process.env[`${name}_FILE`];
  return process.env[name] || (file ? readText(file, `Check ${name}_FILE.`) : "");
}

function dataFolder(): string {
  const usual = process.platform === "darwin" ? "Library/Application Support" : ".local/share";
  const parent = process.env.XDG_DATA_HOME || join(homedir(), usual);
  return setting("WORKCELL_DATA_DIR") || join(parent, "workcell");
}

function readText(path: string, cure: string): string {
  try {
    return readFileSync(path, "utf8").trim(); // which also removes a byte-order mark
  } catch (error) {
    throw misconfigured(`${cure} (${messageOf(error)})`);
  }
}
