"""What a spec's `packages` and `toolchains` may say, and the commands that install them."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources

from sandbox_service.drivers.base import ImageInfo
from sandbox_service.guest import layout
from workcell._common.network_advice import network_causes
from workcell.errors import FailedPreconditionError, InvalidArgumentError, WorkcellError
from workcell.sandbox import v1 as pb

MAX_NAMES = 64
MAX_NAME_CHARS = 128
QUOTED_CHARS = 600

# To apt, a final `-` means "remove".
_NAME = r"[A-Za-z0-9_](?:[A-Za-z0-9_.+-]*[A-Za-z0-9_+])?"
_OPERATOR, _VERSION = r"(?:[<>=]=?|[!~]=)", r"[0-9][A-Za-z0-9_.]*\*?"
_SYNTAX = {
    "packages": (re.compile(_NAME), "a name, such as libpq-dev"),
    "toolchains": (
        re.compile(rf"{_NAME}(?:{_OPERATOR}{_VERSION}(?:[,|]{_OPERATOR}?{_VERSION})*)?"),
        "a name and an optional version, such as rust, nodejs=22 or python>=3.10,<3.13",
    ),
}
_FILE_SUFFIXES = (".deb", ".apk", ".rpm", ".conda", ".tar.bz2")

# How apt, apk, dnf and rattler say that they know no such package, or no such version.
_UNKNOWN = re.compile(
    r"Unable to locate package .*|Package .* has no installation candidate"
    r"|\S+ \(no such package\)|No match for argument: .*|Cannot solve the request(?s:.*)"
)
# With an index missing, they would say that of any package.
_NO_INDEX = re.compile(
    r"Failed to (?:fetch|download metadata) .*|WARNING: (?:fetching|updating and opening) .*"
)

_SCRIPTS = resources.files("sandbox_service") / "image"
_INSTALL_PACKAGES = (_SCRIPTS / "install_packages.sh").read_text()
_INSTALL_TOOLCHAINS = (_SCRIPTS / "install_toolchains.py").read_text()


@dataclass(frozen=True)
class Recipe:
    """One step from an image to another that has more installed."""

    field: str
    names: Sequence[str]
    argv: Sequence[str]
    folder: str | None
    """All that the command changes. If None, it needs root and may change anything."""

    def key(self, base: ImageInfo) -> str:
        return hashlib.sha256(json.dumps([base.id, *self.argv]).encode()).hexdigest()[:24]

    def failure(self, cause: str) -> WorkcellError:
        return FailedPreconditionError("INSTALL_FAILED", self._message(cause))

    def diagnose(self, ending: pb.Exit, output: str) -> WorkcellError:
        if ending.reason == pb.EXIT_REASON_DISK_LIMIT:
            return self.failure(
                "they need more disk than WORKCELL_INSTALL_DISK_BYTES, or than the tenant has left"
            )
        if ending.reason != pb.EXIT_REASON_EXITED:
            return self.failure(f"the installer ended with {pb.ExitReason.Name(ending.reason)}")
        if causes := network_causes(ending, output):
            return self.failure(" ".join(causes))
        if no_index := _NO_INDEX.search(output):
            return self.failure(_quoted(no_index[0]))
        if unknown := _UNKNOWN.findall(output):
            cause = _quoted("; ".join(unknown))
            return InvalidArgumentError("PACKAGE_NOT_FOUND", self._message(cause))
        return self.failure(_quoted(output[-QUOTED_CHARS:]))

    def _message(self, cause: str) -> str:
        return f"Can't install the {self.field} {' '.join(self.names)}: {cause.rstrip('.')}."


def check_names(spec: pb.SandboxSpec) -> None:
    for field, (syntax, example) in _SYNTAX.items():
        names = getattr(spec, field)
        if len(names) > MAX_NAMES:
            raise InvalidArgumentError("BAD_PACKAGE", f"List at most {MAX_NAMES} {field}.")
        for name in names:
            is_file = name.endswith(_FILE_SUFFIXES)
            if len(name) > MAX_NAME_CHARS or is_file or not syntax.fullmatch(name):
                raise InvalidArgumentError(
                    "BAD_PACKAGE",
                    f"{field} can't have {name[:MAX_NAME_CHARS]!r}. Each entry is {example}, of up "
                    f"to {MAX_NAME_CHARS} characters, with no option, path, URL or channel.",
                )


def recipes_for(spec: pb.SandboxSpec, conda_channel: str) -> list[Recipe]:
    """In the order in which they are installed."""
    recipes = []
    if names := sorted({*spec.packages}):
        argv = ["sh", "-c", _INSTALL_PACKAGES, "sh", *names]
        recipes.append(Recipe("packages", names, argv, None))
    if names := sorted({*spec.toolchains}):
        argv = ["python3", "-c", _INSTALL_TOOLCHAINS, conda_channel, layout.TOOLCHAINS, *names]
        recipes.append(Recipe("toolchains", names, argv, layout.TOOLCHAINS))
    return recipes


def _quoted(output: str) -> str:
    """As one line, with nothing that a terminal would act on."""
    shown = "".join(c if c.isprintable() else " " for c in output[:QUOTED_CHARS])
    return " ".join(shown.split())
