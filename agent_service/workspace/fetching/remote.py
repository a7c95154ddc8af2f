"""Git's commands that use the network, and the URLs that a repository gives for them."""

import os
import re
import signal
import subprocess
from pathlib import Path
from urllib.parse import urljoin, urlsplit

_VARIABLES = {
    "GIT_ALLOW_PROTOCOL": "http:https",
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_CONFIG_GLOBAL": os.devnull,
    "LC_ALL": "C",
}
_SSH_OR_GIT = re.compile(
    r"(?:ssh|git|git\+ssh)://(?:[^/@]*@)?([^/:]+)(?::\d+)?/(.*)|(?:[^/@:]*@)?([\w.-]+):(?!//|:)/?(.*)"
)
_BLOCK_BYTES = 512  # the unit of `ulimit -f`


class FetchError(Exception):
    """The message is for the caller."""


def git(
    folder: Path, *arguments: str, seconds: float | None = None, max_bytes: int | None = None
) -> tuple[str, str]:
    """Gives its output and its messages. `max_bytes` bounds each file that it writes."""
    limit = f"ulimit -f {max_bytes // _BLOCK_BYTES}; " if max_bytes else ""
    with subprocess.Popen(
        ["sh", "-c", f'{limit}exec git "$@"', "git", "-c", "gc.auto=0", *arguments],
        cwd=folder,
        env=os.environ | _VARIABLES,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        process_group=0,
    ) as process:
        try:
            output, said = map(os.fsdecode, process.communicate(timeout=seconds))
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            raise FetchError(f"git took more than {seconds} s.") from None
    if process.returncode:
        raise FetchError(said.strip())
    return output, said


def web_url(url: str, parent: str) -> str:
    """A submodule's URL. The gate carries no SSH, and hosts serve the same paths over HTTPS."""
    if url.startswith(("./", "../")):
        return urljoin(parent.rstrip("/") + "/", url).rstrip("/")
    if url.lower().startswith(("http://", "https://")):
        return url
    if not (found := _SSH_OR_GIT.fullmatch(url)):
        raise FetchError(f"Its URL, {url}, is not http, https, SSH or relative.")
    host, path = found[1] or found[3], found[2] or found[4] or ""
    origin = urlsplit(parent)
    if host.lower() == origin.hostname:
        return f"{origin.scheme}://{origin.netloc}/{path}"
    return f"https://{host}/{path}"
