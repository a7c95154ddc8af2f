"""Prints the probes' records and the JUnit XML that the check wrote, and clears up.

The output is compressed with zlib, and has fields with zero bytes between them: the paths of the
source files, a line each, and then a path and a content for each file. A record's path is empty.
"""

import codecs
import itertools
import os
import re
import shutil
import sys
import time
import zlib
from collections.abc import Collection, Iterator
from contextlib import suppress

from .limits import MAX_BYTES, MAX_FILES, MAX_SOURCES
from .prepare import INSTALLED, STARTED, WORKSPACE
from .record import RECORDS

_HEAD_BYTES = 4096
_MAX_XML_BYTES = 4 * MAX_BYTES  # With the tests' output, which is not sent.
_NOT_THE_PROJECTS = {".git", ".workcell-checks", "node_modules", "site-packages", "__pycache__"}
# Builds copy these, with whatever sample reports they hold.
_FIXTURES = ("fixtures", "__fixtures__", "testdata", "test-classes", "resources")
_BUILT = ("target", "build", "obj", "vendor")
_SOURCE = re.compile(r"\.(java|kt|scala|groovy|clj|cs|fs|py|rb|php|[cm]?[jt]sx?|go|rs|c|cc|cpp|sh|bats|exs|swift|dart|lua|t)$")  # fmt: skip  # noqa: E501
_JAVA_REPORT = re.compile(rf"{re.escape(WORKSPACE)}/.*(target|build)/.*/TEST-")
_PROLOGUE = re.compile(rb"<\?.*?\?>|<!--.*?-->|<!DOCTYPE[^>\[]*(?:\[.*?\]\s*)?>", re.S)
_ROOT = re.compile(rb"\s*<testsuites?[\s>/]")
_OUTPUT = re.compile(rb"<system-(out|err)>(?:<!\[CDATA\[.*?\]\]>|[^<]+)*+</system-\1>", re.S)
_DECLARATION = re.compile(r"\A<\?xml.*?\?>")


def main() -> None:
    records = list(_walk(RECORDS))
    spans = [(int(each.name.partition("-")[0]), each.stat().st_mtime_ns) for each in records]
    reports = list(itertools.islice(_junit_files(spans), MAX_FILES + 1))

    packer, size = zlib.compressobj(1), 0
    for field in _fields([each.path for each in records], reports):
        sys.stdout.buffer.write(packer.compress(field))
        if (size := size + len(field)) > MAX_BYTES:
            break
    sys.stdout.buffer.write(packer.flush())

    # The probes stay, for a server that the check has left running with them in its environment.
    shutil.rmtree(RECORDS, ignore_errors=True)
    with suppress(OSError), open(INSTALLED) as installed:
        for path in installed.read().splitlines():
            os.unlink(path)


def _fields(records: list[str], reports: list[str]) -> Iterator[bytes]:
    if reports:
        paths = (each.path for each in _walk(WORKSPACE, _BUILT) if _SOURCE.search(each.name))
        sources = (path.removeprefix(f"{WORKSPACE}/") for path in paths)
        yield os.fsencode("\n".join(itertools.islice(sources, MAX_SOURCES)))
    for path in records:
        with open(path, "rb") as record:
            yield b"\0\0" + record.read(MAX_BYTES + 1).replace(b"\0", b"")
    for path in reports:
        content = _OUTPUT.sub(b"", _read_xml(path, _MAX_XML_BYTES))
        yield b"\0" + os.fsencode(path) + b"\0" + content.replace(b"\0", b"")


def _junit_files(spans: list[tuple[int, int]]) -> Iterator[str]:
    """`spans` are the times at which a probed runner was at work."""
    started, now = os.stat(STARTED).st_mtime_ns, time.time_ns()
    for entry in itertools.chain(_walk(WORKSPACE, _FIXTURES), _walk("/tmp", _FIXTURES)):
        if not entry.name.lower().endswith(".xml"):
            continue
        with suppress(OSError):
            status = entry.stat()
            # Anyone can set the time of modification, and a mere chmod sets that of change.
            if status.st_ctime_ns <= started or not started < status.st_mtime_ns <= now:
                continue
            # What a runner or its tests wrote is no news. Maven or Gradle may run beside it.
            by_runner = any(start <= status.st_mtime_ns <= end for start, end in spans)
            if by_runner and not _JAVA_REPORT.match(entry.path):
                continue
            if _ROOT.match(_PROLOGUE.sub(b"", _read_xml(entry.path, _HEAD_BYTES))):
                yield entry.path


def _read_xml(path: str, limit: int) -> bytes:
    with open(path, "rb") as file:
        content = file.read(limit)
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return _DECLARATION.sub("", content.decode("utf-16", "replace")).encode()
    return content.removeprefix(codecs.BOM_UTF8).lstrip()


def _walk(root: str, left_out: Collection[str] = ()) -> Iterator[os.DirEntry[str]]:
    """A project's own regular files, in a fixed order. It follows no link."""
    folders = [root]
    while folders:
        try:
            entries = sorted(os.scandir(folders.pop()), key=lambda entry: entry.name)
        except OSError:
            continue
        for entry in entries:
            if entry.is_file(follow_symlinks=False):
                yield entry
            elif entry.is_dir(follow_symlinks=False) and not (
                entry.name in _NOT_THE_PROJECTS or entry.name in left_out
            ):
                folders.append(entry.path)
