"""A preview's host name, which says where it leads and is also its only credential.

Nothing is stored: the name's first label is the preview itself, encrypted and authenticated.
"""

import base64
import secrets
import struct
from dataclasses import dataclass

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV

# The sandbox's id, the port, the end in seconds, and a salt that keeps any two previews apart. With
# the cipher's 16 bytes, they fill the 63 characters that DNS allows a label.
_FIELDS = struct.Struct("!12sHI5s")


@dataclass(frozen=True)
class Preview:
    sandbox_id: str
    port: int
    expire_time: int


class Labels:
    def __init__(self, key: bytes) -> None:
        self._cipher = AESSIV(key)

    def new(self, preview: Preview) -> str:
        sandbox_id, salt = bytes.fromhex(preview.sandbox_id), secrets.token_bytes(5)
        fields = _FIELDS.pack(sandbox_id, preview.port, preview.expire_time, salt)
        return _text_of(self._cipher.encrypt(fields, None))

    def read(self, label: str) -> Preview | None:
        """None unless this service made the label. The preview may have expired."""
        try:
            sealed = base64.b32decode(f"{label}=", casefold=True)
            sandbox_id, port, expire_time, _ = _FIELDS.unpack(self._cipher.decrypt(sealed, None))
        except (ValueError, InvalidTag):
            return None
        # Base 32 has other spellings of the same bytes, and each would be another origin.
        return Preview(sandbox_id.hex(), port, expire_time) if _text_of(sealed) == label else None


def _text_of(sealed: bytes) -> str:
    return base64.b32encode(sealed).decode().lower().rstrip("=")
