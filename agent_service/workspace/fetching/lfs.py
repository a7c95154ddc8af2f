"""Replaces Git LFS pointers with their content, through LFS's batch API."""

import hashlib
import json
import re
import shutil
import urllib.request
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException, HTTPResponse
from pathlib import Path
from typing import Any, NamedTuple

from agent_service.workspace.fetching.remote import FetchError, web_url
from workcell._common.history.git import Git

MAX_TOTAL_BYTES = 1024**3
MAX_POINTER_BYTES = 1024  # by LFS's specification
MAX_ANSWER_BYTES = 16 * 1024 * 1024
BATCH_OBJECTS = 100
PARALLEL_DOWNLOADS = 8
SILENCE_SECONDS = 60
CHUNK_BYTES = 256 * 1024

MEDIA_TYPE = "application/vnd.git-lfs+json"
USER_AGENT = "git-lfs/3 (Workcell)"
_POINTER = re.compile(
    rb"version https://\S+/spec/v1\r?\noid sha256:([0-9a-f]{64})\r?\nsize (\d{1,18})\s*"
)


class Pointer(NamedTuple):
    oid: str
    size: int


class LargeFiles:
    """Of one clone, with its submodules."""

    def __init__(self) -> None:
        self._room = MAX_TOTAL_BYTES

    def fetch(self, git: Git, url: str) -> None:
        files = _pointers(git)
        self._room -= sum(pointer.size * len(paths) for pointer, paths in files.items())
        if self._room < 0:
            raise FetchError(f"There are over {MAX_TOTAL_BYTES // 1024**2:,} MiB of LFS files.")
        pointers = list(files)
        for start in range(0, len(pointers), BATCH_OBJECTS):
            batch = {pointer: files[pointer] for pointer in pointers[start : start + BATCH_OBJECTS]}
            try:
                _fetch_batch(endpoint_of(git, url), batch)
            except (OSError, HTTPException) as error:
                raise FetchError(f"Can't download the LFS files: {error}") from None
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                raise FetchError(f"The LFS server's answer is malformed: {error!r}") from None


def _pointers(git: Git) -> dict[Pointer, list[Path]]:
    files: dict[Pointer, list[Path]] = {}
    for name in git.fields("ls-files", "-z", "--", ":(attr:filter=lfs)"):
        path = git.folder / name
        is_small = path.is_file() and path.stat().st_size < MAX_POINTER_BYTES
        if is_small and not path.is_symlink() and (found := _POINTER.fullmatch(path.read_bytes())):
            files.setdefault(Pointer(found[1].decode(), int(found[2])), []).append(path)
    return files


def endpoint_of(git: Git, url: str) -> str:
    if git.fields("ls-files", "-z", ".lfsconfig") and (
        named := git.text("config", "--blob", "HEAD:.lfsconfig", "lfs.url", may_find_none=True)
    ):
        return web_url(named, url).rstrip("/")
    return url.rstrip("/").removesuffix(".git") + ".git/info/lfs"


def _fetch_batch(endpoint: str, files: dict[Pointer, list[Path]]) -> None:
    objects = [pointer._asdict() for pointer in files]
    body = json.dumps({"operation": "download", "transfers": ["basic"], "objects": objects})
    headers = {"Accept": MEDIA_TYPE, "Content-Type": MEDIA_TYPE}
    with _open(f"{endpoint}/objects/batch", headers, body.encode()) as answer:
        offers = {
            each["oid"]: each for each in json.loads(answer.read(MAX_ANSWER_BYTES))["objects"]
        }
    with ThreadPoolExecutor(PARALLEL_DOWNLOADS) as pool:
        list(pool.map(lambda each: _download(each, offers.get(each.oid, {}), files[each]), files))


def _download(pointer: Pointer, offer: dict[str, Any], paths: list[Path]) -> None:
    first, *copies = paths
    if not (action := (offer.get("actions") or {}).get("download")):
        why = (offer.get("error") or {}).get("message", "it offers no download")
        raise FetchError(f"The LFS server does not give {first.name}: {why}")
    digest, left = hashlib.sha256(), pointer.size
    with _open(action["href"], action.get("header") or {}) as answer, first.open("wb") as file:
        while chunk := answer.read(min(left, CHUNK_BYTES)):
            digest.update(chunk)
            left -= file.write(chunk)
    if digest.hexdigest() != pointer.oid:
        raise FetchError(f"The LFS server's {first.name} does not match its checksum.")
    for copy in copies:
        shutil.copyfile(first, copy)


def _open(url: str, headers: Mapping[str, str], body: bytes | None = None) -> HTTPResponse:
    if not url.lower().startswith(("http://", "https://")):
        raise FetchError("The LFS server names a URL that is not http or https.")
    request = urllib.request.Request(url, body, {"User-Agent": USER_AGENT})
    for name, value in headers.items():  # they may hold a token, which is for this host alone
        request.add_unredirected_header(name, value)
    answer: HTTPResponse = urllib.request.urlopen(request, timeout=SILENCE_SECONDS)
    return answer
