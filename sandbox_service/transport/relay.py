"""How a driver starts a guest, and reaches it through a relay where its standard streams won't do.

The driver keeps each sandbox's key where no command can read it, and runs the relay where no
command can trace it.
"""

import hashlib
import secrets

from sandbox_service.guest import layout
from sandbox_service.guest.relay import KEY_BYTES

_PYTHON = [*layout.tool("python3"), "-I", "-S", "-X", "utf8", "-c"]
RELAY_COMMAND = [*_PYTHON, "from guest.relay import main; main()"]


def new_key() -> str:
    return secrets.token_hex(KEY_BYTES // 2)


def guest_command(key: str | None, *, has_keeper: bool = False) -> list[str]:
    """With a key, the guest admits relays, and outlives the end of its standard input."""
    key_hash = key and hashlib.sha256(greeting(key)).hexdigest()
    return [*_PYTHON, f"from guest.main import main; main({key_hash!r}, {has_keeper})"]


def greeting(key: str) -> bytes:
    """What the relay's input must start with."""
    return key.encode()
