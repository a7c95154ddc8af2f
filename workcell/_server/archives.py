"""Packs files that are in memory."""

import io
import tarfile
from collections.abc import Iterable

from workcell._server.offloading import time_sliced


def tar_of(files: Iterable[tuple[str, bytes | None]], mtime: int = 0) -> bytes:
    """None is a folder's content. The same files give the same bytes."""
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        for name, content in time_sliced(files):
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(content or b""), mtime
            if content is None:
                member.type, member.mode = tarfile.DIRTYPE, 0o755
            archive.addfile(member, io.BytesIO(content or b""))
    return packed.getvalue()
