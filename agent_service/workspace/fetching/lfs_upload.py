"""Uploads a commit's new Git LFS objects through LFS's batch API, as git-lfs does before a push.

It runs in the sandbox that pushes. Its argument is a folder of files named by their SHA-256.
"""

import json
import os
import sys
import urllib.request
from collections.abc import Mapping
from http.client import HTTPException
from pathlib import Path
from typing import IO, Any
from urllib.parse import urlsplit

from agent_service.workspace.fetching import lfs
from agent_service.workspace.fetching.remote import FetchError
from workcell._common.history.git import Git, GitError

_JSON = {"Accept": lfs.MEDIA_TYPE, "Content-Type": lfs.MEDIA_TYPE}


class Uploader:
    def __init__(self, url: str, authorization: str, branch: str) -> None:
        self._origin = urlsplit(url)[:2]
        self._authorization = authorization
        self._branch = branch
        self._endpoint = lfs.endpoint_of(Git(Path.cwd()), url)

    def upload(self, files: list[Path]) -> None:
        objects = [{"oid": file.name, "size": file.stat().st_size} for file in files]
        batch = {"operation": "upload", "transfers": ["basic"], "objects": objects}
        body = json.dumps(batch | {"ref": {"name": f"refs/heads/{self._branch}"}}).encode()
        answer = json.loads(self._send("POST", f"{self._endpoint}/objects/batch", _JSON, body))
        offers = {each["oid"]: each for each in answer["objects"]}
        for file, described in zip(files, objects, strict=True):
            if error := offers[file.name].get("error"):
                raise FetchError(str(error["message"]))
            self._transfer(file, described, offers[file.name].get("actions") or {})

    def _transfer(self, file: Path, described: dict[str, Any], actions: dict[str, Any]) -> None:
        """The server offers no action for an object that it has."""
        if upload := actions.get("upload"):
            headers = {"Content-Type": "application/octet-stream"} | _headers(upload)
            if "Transfer-Encoding" not in headers:
                headers["Content-Length"] = str(described["size"])
            with file.open("rb") as content:
                self._send("PUT", upload["href"], headers, content)
        if verify := actions.get("verify"):
            body = json.dumps(described).encode()
            self._send("POST", verify["href"], _JSON | _headers(verify), body)

    def _send(
        self, method: str, url: str, headers: Mapping[str, str], body: bytes | IO[bytes]
    ) -> bytes:
        if urlsplit(url).scheme not in ("http", "https"):
            raise FetchError("The LFS server names a URL that is not http or https.")
        if self._authorization and urlsplit(url)[:2] == self._origin:
            headers = {"Authorization": self._authorization, **headers}
        request = urllib.request.Request(url, body, {"User-Agent": lfs.USER_AGENT}, method=method)
        for name, value in headers.items():  # they may hold a token, which is for this host alone
            request.add_unredirected_header(name, value)
        with urllib.request.urlopen(request, timeout=lfs.SILENCE_SECONDS) as answer:
            if answer.url != url:  # urllib has turned the request into a GET
                raise FetchError("The LFS server redirects. Use the repository's present URL.")
            return bytes(answer.read(lfs.MAX_ANSWER_BYTES))


def _headers(action: dict[str, Any]) -> dict[str, str]:
    return {name.title(): value for name, value in (action.get("header") or {}).items()}


def main() -> None:
    files = sorted(Path(sys.argv[1]).iterdir())
    try:
        uploader = Uploader(*(os.environ[name] for name in ("URL", "AUTHORIZATION", "BRANCH")))
        for start in range(0, len(files), lfs.BATCH_OBJECTS):
            uploader.upload(files[start : start + lfs.BATCH_OBJECTS])
    except (FetchError, GitError, OSError, HTTPException) as error:
        sys.exit(f"Can't upload the LFS files: {error}")
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        sys.exit(f"The LFS server's answer is malformed: {error!r}")
