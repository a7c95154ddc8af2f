"""The identity of this service, which marks its containers and signs its records."""

import fcntl
import hashlib
import hmac
import os
import secrets
import shutil
import socket
from pathlib import Path

import filelock

from sandbox_service.settings import SandboxSettings
from workcell.errors import ConfigurationError

# A service that has just been killed may take a moment to let go of its lock.
LOCK_WAIT_SECONDS = 2
_EPHEMERAL = "ephemeral-sandbox-"


class Instance:
    """Holds the instance's lock for the life of the process."""

    def __init__(self, settings: SandboxSettings, *, ephemeral: bool) -> None:
        self.is_ephemeral = ephemeral
        self._key = settings.kept_secret(None, "sandbox-key").encode()
        self.data_dir = folder = settings.data_dir.resolve()
        self.id = secrets.token_hex(8) if ephemeral else self.sign(str(folder))[:16]
        self._lock_path = folder / f"sandbox-{self.id}.lock"
        self._lock = filelock.FileLock(self._lock_path, mode=0o600, thread_local=False)
        try:
            self._lock.acquire(LOCK_WAIT_SECONDS)
        except filelock.Timeout:
            raise ConfigurationError(
                f"Another sandbox service is using {folder}. Stop it, or give this one "
                "its own WORKCELL_DATA_DIR."
            ) from None
        # For `is_abandoned`: an ephemeral instance names the file that it locks while it lives.
        self.lock_name = f"{_this_user()}{self._lock_path}" if ephemeral else ""
        # For its records. A copy of the data folder is another instance, and must not share them.
        self.folder = folder / f"{_EPHEMERAL if ephemeral else 'sandbox-'}{self.id}"
        self.folder.mkdir(mode=0o700, exist_ok=True)
        for other in folder.glob(f"{_EPHEMERAL}*"):
            lock = folder / f"sandbox-{other.name.removeprefix(_EPHEMERAL)}.lock"
            if is_abandoned(f"{_this_user()}{lock}"):
                shutil.rmtree(other, ignore_errors=True)

    def sign(self, text: str) -> str:
        return hmac.new(self._key, text.encode(errors="replace"), hashlib.sha256).hexdigest()

    def key_for(self, purpose: str) -> bytes:
        """32 secret bytes, the same after a restart."""
        return bytes.fromhex(self.sign(f"key for {purpose}"))

    def close(self) -> None:
        if self.is_ephemeral:
            shutil.rmtree(self.folder, ignore_errors=True)
            self._lock_path.unlink(missing_ok=True)
        self._lock.release()


def is_abandoned(lock_name: str) -> bool:
    """Whether the lock is that of an ephemeral instance, of this user and machine, that died."""
    owner, slash, path = lock_name.partition("/")
    if owner != _this_user():
        return False
    try:
        with Path(slash + path).open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return True


def _this_user() -> str:
    """Services in containers can share an engine and a host name, and yet not their files."""
    root = os.stat("/")
    return f"{os.getuid()}@{socket.gethostname()}:{root.st_dev}:{root.st_ino}:"
