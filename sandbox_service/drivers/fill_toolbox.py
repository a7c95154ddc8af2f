"""Runs in the toolbox image: `python3 fill_toolbox.py GUEST_SOURCE TOOLBOX`.

It copies that image's Python, git and ripgrep, with their libraries and loader, and the guest.
"""

import fcntl
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

UNUSED = ("site-packages", "dist-packages", "test", "idlelib", "tkinter", "ensurepip", "config-*")
HOSTS = "127.0.0.1 localhost sandbox\n::1 localhost ip6-localhost ip6-loopback\n"
# For an image that has no certificates of its own.
ROOTS = Path("/etc/ssl/certs/ca-certificates.crt")
# Loads every part of the guest, which proves the copy and leaves its bytecode compiled.
IMPORT_GUEST = """
import guest, importlib, pkgutil, threading, termios, bz2, gzip, lzma, encodings.cp437
import encodings.utf_16_be, shlex
for module in pkgutil.walk_packages(guest.__path__, "guest."):
    importlib.import_module(module.name)
"""


def fill(guest: Path, draft: Path) -> None:
    programs = {"python3": sys.executable, "git": shutil.which("git"), "rg": shutil.which("rg")}
    source = Path(os.__file__).parent
    library = draft / source.parent.name / source.name
    shutil.copytree(
        source, library, ignore=shutil.ignore_patterns(*UNUSED), ignore_dangling_symlinks=True
    )
    shutil.copytree(guest, library / "guest")
    (draft / "hosts").write_text(HOSTS)
    if ROOTS.exists():
        shutil.copy(ROOTS, draft / "roots.pem")
    for folder in ("bin", "lib"):
        (draft / folder).mkdir(exist_ok=True)
    for name, path in programs.items():
        if not path:
            sys.exit(f"it has no {name}")
        shutil.copy(path, draft / "bin" / name)
    binaries = [*map(str, programs.values()), *map(str, source.glob("lib-dynload/*.so"))]
    needs = subprocess.run(["ldd", *binaries], capture_output=True, text=True, check=False).stdout
    for name, path in set(re.findall(r"^\s+(?:(\S+) => )?(/\S+) \(0x", needs, re.MULTILINE)):
        shutil.copy(path, draft / "lib" / Path(name or path).name)
        if Path(path).name.startswith("ld-"):
            shutil.copy(path, draft / "ld.so")
    run = [str(draft / "ld.so"), "--library-path", str(draft / "lib")]
    subprocess.run([*run, str(draft / "bin/python3"), "-I", "-S", "-c", IMPORT_GUEST], check=True)
    for name in ("git", "rg"):
        subprocess.run([*run, str(draft / "bin" / name), "--version"], check=True)


def main(guest: Path, toolbox: Path) -> None:
    """Several may run at once, or be killed: the toolbox appears whole, by one rename."""
    if sys.version_info < (3, 11):  # noqa: UP036 (this is the image's Python, not the service's)
        sys.exit("its Python is older than 3.11")
    fcntl.flock(os.open(toolbox.parent, os.O_RDONLY), fcntl.LOCK_EX)
    if not toolbox.exists():
        draft = toolbox.with_name("draft")
        shutil.rmtree(draft, ignore_errors=True)
        fill(guest, draft)
        draft.rename(toolbox)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
