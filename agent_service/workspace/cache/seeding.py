"""Gives a setup that has to run what the package managers downloaded for an earlier one."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from agent_service.workspace.cache.calling import call
from agent_service.workspace.cache.entries import Entry
from agent_service.workspace.cache.keys import Keys
from agent_service.workspace.cache.programs import downloads
from agent_service.workspace.provision import Provisioner, Untouched
from agent_service.workspace.sandbox_connection import SandboxLostError
from workcell.sandbox import v1 as sandbox_pb

# Each entry passes on all that it was given, so this is also what ends their growth.
MAX_BYTES = 1024**3
# Of the sandbox's disk limit. A setup that fits without the downloads should fit with them.
MAX_SHARE = 1 / 4


def best_donor(entries: Sequence[Entry], keys: Keys) -> Entry | None:
    """An unrelated project's downloads would cost more to copy than they could save."""

    def likeness(entry: Entry) -> tuple[bool, bool]:
        return entry.keys.project == keys.project, entry.keys.commands == keys.commands

    allowed = (each for each in entries if each.has_downloads and each.keys.scope == keys.scope)
    return max((each for each in allowed if any(likeness(each))), key=likeness, default=None)


async def copy_downloads(provisioner: Provisioner, donor: Entry, fresh: Untouched) -> bool:
    """They are copied, so the sandbox gets nothing else of the entry, and can't write to it."""
    with suppress(SandboxLostError):  # if it is the fresh one, its next call finds that out
        purpose = f"{fresh.purpose}-downloads"
        source = await provisioner.fork(purpose, donor.checkpoint_id, offline=True, may_wait=False)
        try:
            disk_bytes = (await fresh.sandbox.describe()).spec.limits.disk_bytes
            most_bytes = min(MAX_BYTES, int(disk_bytes * MAX_SHARE))
            if home := await call(source, "pack", downloads.pack, most_bytes):
                read = sandbox_pb.ReadFileRequest(
                    path=downloads.ARCHIVE, allow_outside_workspace=True
                )
                upload = sandbox_pb.UploadArchiveRequest(
                    path=home, operation_id="downloads", allow_outside_workspace=True
                )
                await fresh.sandbox.upload_archive(upload, partial(source.file_pieces, read))
            return bool(home)
        finally:
            await provisioner.release(source)
    return False
