"""Packs what the package managers downloaded, and nothing that they built from the project."""

import glob
import os
import tarfile
from collections.abc import Iterator

ARCHIVE = "/tmp/.workcell-downloads.tar"

# In the home folder. pip's `wheels` and uv's `sdists` are left out: they have local builds.
_FOLDERS = (
    *(".cache/pip/http*", ".cache/pdm/http", ".cache/pypoetry/artifacts", ".cache/pypoetry/cache"),
    *(".cache/uv/simple-v*", ".cache/uv/wheels-v*/pypi", ".cache/uv/wheels-v*/index"),
    *(".npm/_cacache", ".cache/pnpm-store", ".local/share/pnpm/store"),
    *(".cache/pnpm/metadata*", ".cache/pnpm/v*/metadata*"),
    *(".cache/yarn/v*/npm-*", ".yarn/berry/cache"),
    "go/pkg/mod/cache/download",
    *(".cargo/registry/cache", ".cargo/registry/index", ".cargo/git/db"),
    *(".m2/repository", ".m2/wrapper", ".gradle/caches/modules-2", ".gradle/wrapper/dists"),
)
# uv keeps each wheel there, unpacked, and links to it.
_UV_ARCHIVES = ".cache/uv/archive-v"
_MAVEN_INSTALLED = "maven-metadata-local.xml"
_MAVEN_FAILURE = ".lastUpdated"


def has_any() -> bool:
    return any(_files(os.environ["HOME"]))


def pack(most_bytes: int) -> str:
    """Writes ARCHIVE, and gives the folder to unpack it in. Nothing if it would be larger."""
    home = os.environ["HOME"]
    paths = list(dict.fromkeys(_files(home)))
    if sum(os.lstat(f"{home}/{path}").st_size + tarfile.BLOCKSIZE for path in paths) > most_bytes:
        return ""
    with tarfile.open(ARCHIVE, "w", format=tarfile.GNU_FORMAT) as archive:
        for path in paths:
            archive.add(f"{home}/{path}", path, recursive=False)
    return home


def _files(home: str) -> Iterator[str]:
    waiting = [found for pattern in _FOLDERS for found in glob.glob(pattern, root_dir=home)]
    while waiting:
        path = waiting.pop()
        whole = f"{home}/{path}"
        if os.path.islink(whole):
            target = os.path.relpath(os.path.realpath(whole), os.path.realpath(home))
            if target.startswith(_UV_ARCHIVES) and not path.startswith(_UV_ARCHIVES):
                waiting.append(target)
            if path.startswith((".cache/uv/", ".cache/yarn/")):
                yield path
        elif os.path.isdir(whole):
            if _MAVEN_INSTALLED not in (names := os.listdir(whole)):
                waiting += (f"{path}/{name}" for name in names)
                yield from [] if names else [path]  # git needs its empty folders
        elif os.path.isfile(whole) and not path.endswith(_MAVEN_FAILURE):
            yield path
