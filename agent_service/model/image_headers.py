"""An image's type, width and height, from its header.

The bytes are a tenant's, so the work is bounded, which it is not in the libraries that do this.
"""

import re
import struct

MAX_JPEG_SEGMENTS = 500
UNKNOWN = (0, 0)
_JPEG_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF[\x00-\xff]{4}WEBP",
}


def image_type(data: bytes) -> str:
    """Empty if the bytes are no image."""
    return next((kind for kind, start in _SIGNATURES.items() if re.match(start, data)), "")


def image_size(data: bytes) -> tuple[int, int]:
    try:
        if data.startswith(b"\x89PNG") and data[12:16] == b"IHDR":
            return struct.unpack_from(">II", data, 16)
        if data.startswith(b"GIF8"):
            return struct.unpack_from("<HH", data, 6)
        if data.startswith(b"\xff\xd8"):
            return _jpeg_size(data)
        if data[8:12] == b"WEBP":
            return _webp_size(data)
    except struct.error:
        pass
    return UNKNOWN


def _jpeg_size(data: bytes) -> tuple[int, int]:
    position = 2
    for _ in range(MAX_JPEG_SEGMENTS):
        lead, marker, length = struct.unpack_from(">BBH", data, position)
        if lead != 0xFF:
            break
        if marker in _JPEG_FRAME_MARKERS:
            height, width = struct.unpack_from(">HH", data, position + 5)
            return width, height
        position += 1 if marker == 0xFF else 2 + length  # a marker may follow padding
    return UNKNOWN


def _webp_size(data: bytes) -> tuple[int, int]:
    match data[12:16]:
        case b"VP8 ":
            width, height = struct.unpack_from("<HH", data, 26)
            return width & 0x3FFF, height & 0x3FFF
        case b"VP8L":
            (bits,) = struct.unpack_from("<I", data, 21)
            return (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
        case b"VP8X":
            width, height = struct.unpack_from("<3s3s", data, 24)
            return int.from_bytes(width, "little") + 1, int.from_bytes(height, "little") + 1
    return UNKNOWN
