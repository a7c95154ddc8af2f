"""Argument parsing and exit codes that the commands share."""

import argparse
import os
from typing import Any, NoReturn

FAILED = 1
COULD_NOT_START = 2
INTERRUPTED = 130


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str = "", **options: Any) -> None:
        super().__init__(
            prog=f"workcell {command}".strip(),
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
            **options,
        )
        self.add_argument("--env-file", metavar="FILE", help="read settings from this file")

    def error(self, message: str) -> NoReturn:
        self.exit(COULD_NOT_START, f"error: {message}. See `{self.prog} --help`.\n")

    def add_server(self, meaning: str, default: str | None = None) -> None:
        self.add_argument("--server", metavar="ADDR", default=default, help=meaning)
        self.add_argument(
            "--plaintext", action="store_true", help="reach another machine without TLS"
        )

    def add_list(self, *flags: str, **options: Any) -> None:
        self.add_argument(*flags, action="append", default=[], **options)

    def add_pairs(self, *flags: str, help: str) -> None:
        self.add_list(*flags, type=_pair, metavar="NAME=VALUE", help=help)

    def add_sandbox(self) -> None:
        self.add_argument("--image", default="", help="the sandbox's image")
        self.add_argument(
            "--workdir", default="", metavar="PATH", help="the workspace's path in it"
        )
        self.add_list("--package", metavar="NAME", help="a system package to add to the image")
        self.add_list("--toolchain", metavar="SPEC", help="one to add, such as nodejs=22")
        self.add_list("--allow-host", metavar="HOST", help="a host that commands may reach")
        self.add_pairs("-e", "--env", help="a variable for commands")
        self.add_list(
            "--credential",
            dest="credentials",
            type=_credential,
            metavar="HOST=[HEADER:]VARIABLE",
            help="a header for that host, which commands never see; VARIABLE holds its value",
        )


def sandbox_spec(options: argparse.Namespace) -> dict[str, object]:
    return {
        "image": options.image,
        "workdir": options.workdir,
        "packages": options.package,
        "toolchains": options.toolchain,
        "allowed_hosts": options.allow_host,
        "env": dict(options.env),
    }


def positive(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def take_env_file(argv: list[str]) -> list[str]:
    """Handles --env-file for every command, before or after its name, and returns the rest."""
    end = argv.index("--") if "--" in argv else len(argv)
    options, rest = Parser("", add_help=False).parse_known_args(argv[:end])
    if options.env_file:
        os.environ["WORKCELL_ENV_FILE"] = os.path.abspath(options.env_file)
    return rest + argv[end:]


def _pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not name or not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    return name, value


def _credential(text: str) -> dict[str, str]:
    """The value stays out of the process list. No error quotes `text`, which may hold it."""
    host, _, source = text.partition("=")
    header, _, variable = source.rpartition(":")
    if not (value := os.environ.get(variable)):
        raise argparse.ArgumentTypeError(
            "it takes HOST=VARIABLE or HOST=HEADER:VARIABLE, with the name of an exported "
            "variable that holds the header's value"
        )
    return {"host": host, "header": header, "value": value}
