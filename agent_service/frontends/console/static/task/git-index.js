// Reads which files git tracks from .git/index, as gitformat-index(5) describes it.

const SIGNATURE = 0x44495243; // "DIRC"
const HEADER_BYTES = 12;
const STAT_BYTES = 40;
const MODE_OFFSET = 24;
const EXTENDED = 0x4000;

/** Gives each tracked path's mode. It throws if the index has a form that it can't read whole. */
export function readIndex(buffer, hashBytes) {
  const [view, bytes] = [new DataView(buffer), new Uint8Array(buffer)];
  const version = view.getUint32(4);
  if (view.getUint32(0) !== SIGNATURE || version < 2 || version > 4) {
    throw new Error("it has an unknown format");
  }
  const decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  const modes = new Map();
  let [at, path] = [HEADER_BYTES, new Uint8Array()];
  for (let left = view.getUint32(8); left > 0; left--) {
    const start = at;
    at += STAT_BYTES + hashBytes;
    at += view.getUint16(at) & EXTENDED ? 4 : 2;
    let kept = 0;
    if (version === 4) {
      // A path begins as the one before it does, less this many bytes.
      let dropped = bytes[at] & 0x7f;
      while (bytes[at++] & 0x80) dropped = ((dropped + 1) << 7) | (bytes[at] & 0x7f);
      kept = path.length - dropped;
    }
    const end = bytes.indexOf(0, at);
    if (end < 0) throw new Error("it is cut off");
    path = Uint8Array.of(...path.subarray(0, kept), ...bytes.subarray(at, end));
    at = version === 4 ? end + 1 : start + ((end - start + 8) & ~7);
    modes.set(decoder.decode(path), view.getUint32(start + MODE_OFFSET));
  }
  for (; at < bytes.length - hashBytes; at += 8 + view.getUint32(at + 4)) {
    if (decoder.decode(bytes.subarray(at, at + 4)) === "link") throw new Error("it is split");
  }
  return modes;
}
