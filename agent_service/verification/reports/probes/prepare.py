"""Readies the probes' folder, and prints the variables that the check is to run with."""

import glob
import os
import shlex
import shutil
import sys

from .main import command_for
from .record import ADDED, FOLDER, RECORDS, SWITCH, with_probes

WORKSPACE = os.getcwd()  # This step and the collecting one start there.
STARTED = f"{FOLDER}/started"
INSTALLED = f"{FOLDER}/installed"
_MAX_CLOCK_READINGS = 100_000

# A shim finds the real program on the PATH that it is called with.
_SHIM = """#!/bin/sh
real= rest=$PATH:
while [ -z "$real" ] && [ -n "$rest" ]; do
  folder=${{rest%%:*}} rest=${{rest#*:}}
  case $folder in {checks}/*) continue ;; esac
  [ -f "$folder/{name}" ] && [ -x "$folder/{name}" ] && real=$folder/{name}
done
[ -n "$real" ] || {{ echo "{name}: command not found" >&2; exit 127; }}
[ "${switch}" = {probes} ] && {action}
exec "$real" "$@"
"""
_RELAY = 'case " $* " in *" test "* | *" t "*) exec {probe} "$real" "$@" ;; esac'
_RESTORE = (
    'case ${name} in *{entry}*) ;; *) export {name}="{entry}${{{name}:+{gap}${name}}}" ;; esac'
)
# Node would refuse to read the probe, and not start.
_UNDER_PERMISSIONS = (
    'case " $* $NODE_OPTIONS " in *" --permission "* | *" --experimental-permission "*) '
    "NODE_OPTIONS=${{NODE_OPTIONS#{}}} ;; esac"
)


def main() -> None:
    for folder in (RECORDS, f"{FOLDER}/bin"):
        shutil.rmtree(folder, ignore_errors=True)
        os.mkdir(folder)
    _write_shims()
    _write_path_files()
    _mark_start()
    probed = with_probes(dict(os.environ))
    sys.stdout.buffer.write(b"\0".join(os.fsencode(probed[name]) for name in (*ADDED, SWITCH)))


def _write_shims() -> None:
    """go and cargo load no plugins, and a script may replace NODE_OPTIONS or PYTHONPATH."""

    def relay(probe: str) -> str:
        return _RELAY.format(probe=shlex.join(command_for(probe)))

    def restore(name: str) -> str:
        return _RESTORE.format(name=name, entry=ADDED[name][0], gap=ADDED[name][1])

    withdraw = _UNDER_PERMISSIONS.format(ADDED["NODE_OPTIONS"][0])
    actions = {
        "go": relay("go_probe"),
        "cargo": relay("cargo_probe"),
        "node": f"{{ {restore('NODE_OPTIONS')}; {withdraw}; }}",
        "uv": restore("PYTHONPATH"),
    }
    for name, action in actions.items():
        if shutil.which(name):  # Or `command -v` would find a program that is not there.
            with open(f"{FOLDER}/bin/{name}", "w") as shim:
                places = {"checks": os.path.dirname(FOLDER), "probes": FOLDER}
                shim.write(_SHIM.format(name=name, action=action, switch=SWITCH, **places))
                os.fchmod(shim.fileno(), 0o755)


def _write_path_files() -> None:
    """A .pth file starts the probe in a Python whose PYTHONPATH a script has replaced."""
    user_base = os.environ.get("PYTHONUSERBASE") or os.path.expanduser("~/.local")
    folders = set()
    for entry in filter(os.path.isabs, os.get_exec_path()):
        for python in glob.glob(f"{glob.escape(entry)}/python3.*[0-9]"):
            site = f"lib/{os.path.basename(python)}/site-packages"
            is_venv = os.path.exists(f"{entry}/../pyvenv.cfg")
            folders.add(
                os.path.realpath(f"{entry}/../{site}" if is_venv else f"{user_base}/{site}")
            )

    start = f"{FOLDER}/probes/python/sitecustomize.py"
    line = (
        f"import os; os.environ.get({SWITCH!r}) == {FOLDER!r} and os.path.exists({start!r}) and "
        f"exec(__import__('_frozen_importlib_external').SourceFileLoader('', {start!r})"
        f".get_code(''), dict(__file__={start!r}, __name__=''))\n"
    )
    with open(INSTALLED, "w") as installed:
        for folder in folders:
            if not folder.startswith(f"{WORKSPACE}/"):
                path = f"{folder}/workcell-{os.path.basename(FOLDER)}.pth"
                try:
                    os.makedirs(folder, exist_ok=True)
                    with open(path, "w") as file:
                        file.write(line)
                except OSError:  # It is part of the read-only image.
                    continue
                print(path, file=installed)


def _mark_start() -> None:
    """File times move in ticks, so this waits for the next: all that is later is the check's."""
    with open(STARTED, "w") as mark:
        started = os.fstat(mark.fileno()).st_mtime_ns
    for _ in range(_MAX_CLOCK_READINGS):
        os.utime(RECORDS)
        if os.stat(RECORDS).st_mtime_ns > started:
            break
