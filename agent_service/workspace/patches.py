"""A task's patch: each changed file's latest stored section, joined.

So the patch needs no sandbox, and a step stores only the files that it changed.
"""

from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Container, Iterable, Mapping
from urllib.parse import quote_from_bytes, unquote, unquote_to_bytes

from agent_service.journal.journal import Journal
from agent_service.journal.metadata import Files, Section
from agent_service.path_patterns import PathPatterns
from agent_service.workspace.patch_secrets import LostSecrets, adds_mask, shows_secret
from agent_service.workspace.sandbox_client import SandboxHandle
from workcell._server.offloading import offload
from workcell._server.workdir import workdir_of
from workcell.agent import v1 as pb
from workcell.sandbox import v1 as sandbox_pb

MAX_STEP_BYTES = 128 * 1024 * 1024
MAX_INLINE_BYTES = 128 * 1024
SEARCH_BATCH_BYTES = 4 * 1024 * 1024
MAX_LISTED_FILES = 1000
MAX_LISTED_CHARS = 100_000

_SectionsAndSizes = tuple[dict[str, Section | None], Counter[str]]


def names(files: Iterable[str], limit: int) -> list[str]:
    listed, room = [], MAX_LISTED_CHARS
    for path in sorted(files)[:limit]:
        if (room := room - len(path)) < 0:
            break
        listed.append(unquote(path))
    return listed


def adds_file(section: bytes | bytearray) -> bool:
    return section.partition(b"\n")[2].startswith(b"new file mode")


def too_large(files: Mapping[str, Section | None]) -> set[str]:
    return {path for path, section in files.items() if section and not section.artifact_id}


def withheld(request: pb.RunTaskRequest, files: Files) -> set[str]:
    """What a task that ends now leaves out of its patch."""
    return PathRules(request).protected_among(files) | too_large(files)


def without(files: Files, paths: Container[str]) -> Files:
    return {path: section for path, section in files.items() if path not in paths}


def deliverable(request: pb.RunTaskRequest, files: Files) -> Files:
    return without(files, withheld(request, files))


async def store_diff(
    journal: Journal,
    sandbox: SandboxHandle,
    request: sandbox_pb.DiffRequest,
    only: Container[str] = (),
) -> dict[str, Section | None]:
    """A file's size is known only after it has used up the room, so others may need a second go."""
    sections, sizes = await _store_what_fits(journal, sandbox, request, only)
    unstored = too_large(sections)
    room = MAX_STEP_BYTES - sum(size for path, size in sizes.items() if path not in unstored)
    fitting = set()
    for path in sorted(unstored, key=lambda path: (sizes[path], path)):
        if (room := room - sizes[path]) >= 0:
            fitting.add(path)
    if fitting:
        sections |= (await _store_what_fits(journal, sandbox, request, fitting))[0]
    return sections


async def _store_what_fits(
    journal: Journal, sandbox: SandboxHandle, request: sandbox_pb.DiffRequest, only: Container[str]
) -> _SectionsAndSizes:
    async def consume(replies: AsyncIterator[sandbox_pb.DiffResponse]) -> _SectionsAndSizes:
        spans: dict[str, Section] = {}
        sizes: Counter[str] = Counter()
        unstored: set[str] = set()

        async def pieces() -> AsyncGenerator[bytes, None]:
            size = 0
            async for reply in replies:
                path = quote_from_bytes(reply.path)
                if only and path not in only:
                    continue
                sizes[path] += len(reply.data)
                span = spans.setdefault(path, Section("", size, size, adds_file(reply.data)))
                if path in unstored or size + len(reply.data) > MAX_STEP_BYTES:
                    unstored.add(path)
                else:
                    size += len(reply.data)
                    spans[path] = span._replace(end=size)
                    yield reply.data

        artifact_id = await journal.store_artifact(pieces())
        return {
            path: span
            if path in unstored
            else (span._replace(artifact_id=artifact_id) if span.end > span.start else None)
            for path, span in spans.items()
        }, sizes

    return await sandbox.diff(request, consume)


async def read_patch(journal: Journal, files: Files) -> AsyncGenerator[bytes, None]:
    runs: list[Section] = []
    for path in sorted(files, key=unquote_to_bytes):
        section = files[path]
        if runs and (runs[-1].artifact_id, runs[-1].end) == (section.artifact_id, section.start):
            runs[-1] = runs[-1]._replace(end=section.end)
        elif section.artifact_id:
            runs.append(section)
    for run in runs:
        async for piece in journal.read_artifact(run.artifact_id, run.start, run.end):
            yield piece


async def overwritten_secrets(journal: Journal, files: Files) -> list[str]:
    """The files that lose a secret while a mask appears: in them, or where they were moved to."""
    if not any([await offload(adds_mask, diff) async for diff in _in_batches(journal, files)]):
        return []
    lost = LostSecrets(journal.masker)
    async for diff in _in_batches(journal, files):
        await offload(lost.read, diff)
    return lost.paths()


async def _in_batches(journal: Journal, files: Files) -> AsyncGenerator[bytes, None]:
    batches: defaultdict[int, Files] = defaultdict(dict)
    size = 0
    for path, section in files.items():
        size += section.end - section.start
        batches[size // SEARCH_BATCH_BYTES][path] = section
    for batch in batches.values():
        yield b"".join([piece async for piece in read_patch(journal, batch)])


async def publish(journal: Journal, files: Files) -> pb.Patch:
    patch = pb.Patch(
        size_bytes=sum(section.end - section.start for section in files.values()),
        changed_files=names(files, MAX_LISTED_FILES),
        base_commit=journal.state.base_commit,
    )
    if patch.size_bytes > MAX_INLINE_BYTES:
        patch.artifact_id = await journal.store_artifact(read_patch(journal, files))
        return patch
    diff = b"".join([piece async for piece in read_patch(journal, files)])
    if diff:
        patch.artifact_id = await journal.store_artifact(diff)
    # Masking would break the patch, so one that holds a secret is only in its artifact.
    if not diff or not await offload(shows_secret, diff, journal.masker):
        patch.diff = diff
    return patch


class PathRules:
    """The paths that a request protects, and those whose tests it lets the patch change."""

    def __init__(self, request: pb.RunTaskRequest) -> None:
        workdir = workdir_of(request.sandbox)
        self._protected = PathPatterns(request.protected_paths, workdir)
        self._editable = PathPatterns(request.editable_paths, workdir)
        self._all_editable = request.no_default_protected_paths

    def is_protected(self, path: str) -> bool:
        return self._protected.match(path)

    def is_editable(self, path: str) -> bool:
        return (self._all_editable or self._editable.match(path)) and not self.is_protected(path)

    def protected_among(self, files: Files) -> set[str]:
        return {path for path in files if self.is_protected(unquote(path))}
