"""`workcell restore`."""

from pathlib import Path

from agent_service.settings import AgentSettings
from agent_service.store.backup import restore
from agent_service.store.vault import KEY_FILE
from workcell_cli.arguments import Parser
from workcell_cli.databases import add_plaintext, dumper_of
from workcell_cli.terminal import notify

DESCRIPTION = """\
Fills an empty data folder, or a cluster's empty database, from a backup. Run it as
the service's user and with its settings, and then start the service."""


def main(argv: list[str]) -> int:
    parser = Parser("restore", DESCRIPTION)
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="from `workcell backup`")
    add_plaintext(parser)
    options = parser.parse_args(argv)
    settings = AgentSettings.load()
    dumper = dumper_of(settings, plaintext=options.plaintext)
    names = restore(dumper, settings.data_dir, options.folder)
    notify(f"Restored {', '.join(names)}. Unfinished tasks go on when the service starts.")
    if KEY_FILE not in names:
        notify("Start it with the WORKCELL_SECRET_KEY that it had.")
    return 0
