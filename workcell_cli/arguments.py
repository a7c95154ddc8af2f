"""Argument parsing and exit codes that the commands share."""

import argparse
import os
import re
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta, tzinfo
from functools import partial
from typing import Any, NoReturn, TypeVar

FAILED = 1
COULD_NOT_START = 2
INTERRUPTED = 130

Action = TypeVar("Action")

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
_BYTES = {"K": 1024, "M": 1024**2, "G": 1024**3}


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

    def add_tenant(self, *, every: str = "") -> None:
        """With `every`, which says what it gives, there is also --all-tenants."""
        add = self.add_mutually_exclusive_group().add_argument
        add("--tenant", default="", metavar="NAME", help="act for this tenant, as the operator")
        if every:
            add("--all-tenants", action="store_true", help=f"{every}, as the operator")

    def add_dates(self, what: str, zone: tzinfo | None = None) -> None:
        """Dates and times that name no zone are in this one, or else local."""
        since = f"only {what} from then on: 2027-01-31, 2027-01-31T09:00, or as long ago as 7d"
        until = f"only {what} before then, or to the end of that date"
        since += f". Dates and times are {zone or 'local'}, unless they name an offset"
        self.add_argument("--since", type=partial(_moment, zone, 0), metavar="WHEN", help=since)
        self.add_argument("--until", type=partial(_moment, zone, 1), metavar="WHEN", help=until)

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


def choose_action(
    command: str, description: str, actions: Mapping[str, Action], argv: list[str]
) -> tuple[Action, Parser, list[str]]:
    """For actions with options of their own. Each one's docstring describes it to the user."""
    width = max(map(len, actions)) + 2
    summaries = {name: str(action.__doc__) for name, action in actions.items()}
    table = "".join(
        f"\n  {name:{width}}{text.split('. ')[0].rstrip('.')}." for name, text in summaries.items()
    )
    usage = f"workcell {command} ACTION [--help] ..."
    parser = Parser(command, f"{description}\n\nactions:{table}", usage=usage)
    if not argv or argv[0] in ("-h", "--help"):
        parser.parse_args(["--help"])
    if (name := argv[0]) not in actions:
        parser.error(f"an action comes first, and there is none called {name!r}")
    return actions[name], Parser(f"{command} {name}", summaries[name]), argv[1:]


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


def duration(text: str) -> timedelta:
    if not (given := re.fullmatch(r"([1-9][0-9]{0,5})([smhd]?)", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a duration such as 90s, 30m, 6h or 1d")
    return timedelta(seconds=int(given[1]) * _SECONDS[given[2]])


def size(text: str) -> int:
    if not (given := re.fullmatch(r"([1-9][0-9]{0,8})([KMG])(?:I?B)?", text.upper())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 512M or 2G")
    return int(given[1]) * _BYTES[given[2]]


def take_env_file(argv: list[str]) -> list[str]:
    """Handles --env-file for every command, before or after its name, and returns the rest."""
    end = argv.index("--") if "--" in argv else len(argv)
    options, rest = Parser("", add_help=False).parse_known_args(argv[:end])
    if options.env_file:
        os.environ["WORKCELL_ENV_FILE"] = os.path.abspath(options.env_file)
    return rest + argv[end:]


def _moment(zone: tzinfo | None, days_after_a_date: int, text: str) -> datetime:
    try:
        if re.fullmatch(r"[0-9]+[smhd]", text):
            return datetime.now(UTC) - duration(text)
        moment = datetime.fromisoformat(text)
        if len(text) <= len("2027-01-31"):
            moment += timedelta(days=days_after_a_date)
        return moment.replace(tzinfo=moment.tzinfo or zone).astimezone(UTC)
    except (ValueError, OverflowError):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a date such as 2027-01-31, a time such as 2027-01-31T09:00, or a "
            "duration such as 7d"
        ) from None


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
