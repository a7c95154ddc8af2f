"""Encrypts what may hold a caller's secrets."""

import base64
import hashlib
import hmac

from cryptography.fernet import Fernet, InvalidToken

from workcell.errors import FailedPreconditionError

KEY_FILE = "secret-key"


class Vault:
    def __init__(self, key: str) -> None:
        self._fernet = Fernet(base64.urlsafe_b64encode(hashlib.sha256(key.encode()).digest()))
        self._hashing_key = hmac.digest(key.encode(), b"digest", "sha256")

    def digest(self, data: bytes) -> bytes:
        """Unlike a plain hash, it lets nobody without the key test a guess at the data."""
        return hmac.digest(self._hashing_key, data, "sha256")

    def seal(self, data: bytes) -> bytes:
        """A Fernet token without its base64, which would add a third to every upload."""
        return base64.urlsafe_b64decode(self._fernet.encrypt(data))

    def unseal(self, data: bytes) -> bytes:
        is_base64 = data.startswith(b"g")  # as 0.1.0 stored it; a token's first byte is 0x80
        try:
            return self._fernet.decrypt(data if is_base64 else base64.urlsafe_b64encode(data))
        except InvalidToken:
            raise FailedPreconditionError(
                "WRONG_SECRET_KEY",
                "This task was stored under another WORKCELL_SECRET_KEY. Restore that key.",
            ) from None
