// `make test-sdk` copies these tests out of the checkout, installs the package beside them, and
// runs them against services whose addresses and token are in the environment.

import { once } from "node:events";
import { mkdir, mkdtemp, writeFile } from "node:fs/promises";
import { connect, createServer, type AddressInfo, type Socket } from "node:net";
import { dirname, join, resolve } from "node:path";
import type { TestContext } from "node:test";

export const AGENT = process.env.AGENT_ADDRESS!;
export const SANDBOX = process.env.SANDBOX_ADDRESS!;
/** A sandbox service whose image has a Jupyter kernel. */
export const KERNEL = process.env.KERNEL_ADDRESS!;

/** A TCP relay that a test can cut. */
export class Cable {
  address = "";
  /** Bytes from the service that never arrive. */
  cutBefore: string | undefined;
  readonly #sockets = new Set<Socket>();
  readonly #server = createServer();

  static async to(target: string, t: TestContext): Promise<Cable> {
    const cable = new Cable();
    cable.#server.on("connection", (near) => cable.#relay(near, target));
    await once(cable.#server.listen(0, "127.0.0.1"), "listening");
    cable.address = `127.0.0.1:${(cable.#server.address() as AddressInfo).port}`;
    t.after(() => cable.close());
    return cable;
  }

  cut(): void {
    for (const socket of this.#sockets) socket.destroy();
    this.#sockets.clear();
  }

  close(): void {
    this.#server.close();
    this.cut();
  }

  #relay(near: Socket, target: string): void {
    const [host, port] = target.split(":");
    const far = connect(Number(port), host);
    for (const socket of [near, far]) this.#sockets.add(socket.on("error", () => {}));
    near.pipe(far);
    far.on("data", (data) => {
      if (!this.cutBefore || !data.includes(this.cutBefore)) return void near.write(data);
      this.cutBefore = undefined;
      this.cut();
    });
  }
}

export async function folderWith(files: Record<string, string>): Promise<string> {
  const folder = resolve(await mkdtemp("folder-"));
  for (const [name, text] of Object.entries(files)) {
    await mkdir(dirname(join(folder, name)), { recursive: true });
    await writeFile(join(folder, name), text);
  }
  return folder;
}

export async function all<T>(items: AsyncIterable<T>): Promise<T[]> {
  const found: T[] = [];
  for await (const item of items) found.push(item);
  return found;
}
