// Writes a tar archive in the pax format. The files stay on disk until the archive is sent.

const BLOCK = 512;
const encoder = new TextEncoder();

/** Takes `{path, file, isExecutable}` for each member. */
export function tar(members) {
  // This member tells the service not to unwrap a lone top folder.
  const parts = [header(".", "5", 0o755, 0, 0)];
  for (const { path, file, isExecutable } of members) {
    const name = paxRecord("path", path);
    const seconds = Math.max(Math.floor(file.lastModified / 1000), 0);
    parts.push(header("pax", "x", 0o644, name.length, 0), name, padding(name.length));
    parts.push(header("file", "0", isExecutable ? 0o755 : 0o644, file.size, seconds));
    parts.push(file, padding(file.size));
  }
  return new Blob([...parts, new Uint8Array(2 * BLOCK)]);
}

function header(name, type, mode, size, seconds) {
  const block = new Uint8Array(BLOCK);
  const put = (at, text) => block.set(encoder.encode(text), at);
  const putNumber = (at, digits, number) => put(at, number.toString(8).padStart(digits, "0"));
  put(0, name);
  putNumber(100, 7, mode);
  putNumber(124, 11, size);
  putNumber(136, 11, seconds);
  put(148, " ".repeat(8));
  put(156, type);
  put(257, "ustar\x0000");
  const checksum = block.reduce((sum, byte) => sum + byte, 0);
  putNumber(148, 6, checksum);
  block[154] = 0;
  return block;
}

/** A record begins with its own length, those digits included. */
function paxRecord(key, value) {
  const rest = ` ${key}=${value}\n`;
  const size = encoder.encode(rest).length;
  return encoder.encode(`${size + `${size + `${size}`.length}`.length}${rest}`);
}

function padding(size) {
  return new Uint8Array((BLOCK - (size % BLOCK)) % BLOCK);
}
