"""Runs in the default image: `python3 install_toolchains.py CHANNEL PREFIX SPEC...`.

It unpacks packages and compiles their Python, and runs none of their scripts.
"""

import asyncio
import os
import subprocess
import sys
import tempfile
from pathlib import Path

# The prefix may be copied to an older image than this one, such as Debian 10 or Ubuntu 20.04.
_SYSTEM = {"__unix": "0", "__linux": "4.18", "__glibc": "2.28"}
_BUILD_TOOLS = ("cc", "c++", "cpp", "gcc", "g++", "ar", "ld", "nm", "ranlib", "strip")


async def install(channel: str, prefix: str, specs: list[str], cache: Path) -> None:
    sys.path.insert(0, "/opt/rattler")
    import rattler

    client = rattler.Client([rattler.networking.RetryMiddleware()])
    build = rattler.BuildString("0")
    system = [
        rattler.GenericVirtualPackage(rattler.PackageName(name), rattler.Version(version), build)
        for name, version in _SYSTEM.items()
    ]
    records = await rattler.solve(
        [channel],
        [rattler.MatchSpec(spec) for spec in specs],
        gateway=rattler.Gateway(cache_dir=cache / "index", client=client),
        virtual_packages=system,
        add_pip_as_python_dependency=True,
    )
    await rattler.install(
        records,
        prefix,
        cache_dir=cache / "packages",
        client=client,
        execute_link_scripts=False,
        show_progress=False,
    )
    alias_build_tools(Path(prefix, "bin"))
    compile_libraries(Path(prefix))


def compile_libraries(prefix: Path) -> None:
    """Pure Python packages come with no bytecode, and a sandbox can't write it there."""
    python = prefix / "bin/python3"
    folders = {str(each.resolve()) for each in prefix.glob("lib/python3*/site-packages")}
    if python.exists() and folders:
        # `-S`, so that no package's `.pth` file runs. A file that doesn't compile stays as it is.
        command = [str(python), "-I", "-S", "-m", "compileall", "-qq", "-x", "/tests/", *folders]
        subprocess.run(command, check=False)


def alias_build_tools(folder: Path) -> None:
    """Go and Ruby call a compiler by the name of conda's, which they don't depend on."""
    folder.mkdir(exist_ok=True)
    for tool in _BUILD_TOOLS:
        alias = folder / f"{os.uname().machine}-conda-linux-gnu-{tool}"
        if not os.path.lexists(alias):
            alias.write_text(f'#!/bin/sh\nexec {tool} "$@"\n')
            alias.chmod(0o755)


if __name__ == "__main__":
    # Not by an ordinary exit, at which rattler's threads can crash the interpreter.
    try:
        asyncio.run(install(sys.argv[1], sys.argv[2], sys.argv[3:], Path(tempfile.mkdtemp())))
    except Exception as error:
        print(error, file=sys.stderr, flush=True)
        os._exit(1)
    os._exit(0)
