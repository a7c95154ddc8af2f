"""Keeps a setup's edits to recorded files out of snapshots, also as those files change again."""

from .objects import ObjectWriter

MAX_MERGED_BYTES = 16 * 1024 * 1024
_SYMLINK = b"120000"

# A file's mode and blob id, or None if there is no such file.
Version = tuple[bytes, bytes] | None
# By path: the file before the excluded edit, and after it; and the last pair of what was on disk
# and what is recorded for it.
Edits = dict[bytes, tuple[Version, Version, tuple[Version, Version]]]


def recorded_version(objects: ObjectWriter, edits: Edits, path: bytes, on_disk: Version) -> Version:
    """The file as it would be without the excluded edit."""
    before, after, (last_on_disk, recorded) = edits[path]
    if on_disk != last_on_disk:
        recorded = _merge(objects, after, before, on_disk)
        edits[path] = (before, after, (on_disk, recorded))
    return recorded


def version_for_disk(
    objects: ObjectWriter, edits: Edits, path: bytes, recorded: Version
) -> Version:
    """The file with the excluded edit made again."""
    before, after, _ = edits[path]
    on_disk = _merge(objects, before, after, recorded)
    edits[path] = (before, after, (on_disk, recorded))
    return on_disk


def _merge(objects: ObjectWriter, base: Version, ours: Version, theirs: Version) -> Version:
    if theirs == base:
        return ours
    if not (base and ours and theirs) or _SYMLINK in (base[0], ours[0], theirs[0]):
        return theirs
    mode = ours[0] if theirs[0] == base[0] else theirs[0]
    if base[1] in (ours[1], theirs[1]):
        return mode, ours[1] if theirs[1] == base[1] else theirs[1]
    from .merge import merge

    contents = _read_blobs([base[1], ours[1], theirs[1]])
    return mode, objects.add(b"blob", merge(*contents)) if contents else theirs[1]


def _read_blobs(ids: list[bytes]) -> list[bytes]:
    """Gives none if one is too large."""
    from subprocess import PIPE

    from .programs import git

    contents = []
    with git("cat-file", "--batch=%(objectsize)", stdin=PIPE) as program:
        for blob_id in ids:
            program.send(blob_id.hex().encode() + b"\n")
            if (size := int(program.output.readline())) > MAX_MERGED_BYTES:
                program.stop()
                return []
            contents.append(program.output.read(size + 1)[:-1])
    return contents
