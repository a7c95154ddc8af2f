"""`workcell backup`."""

from pathlib import Path

from agent_service.settings import AgentSettings
from agent_service.store.backup import back_up
from agent_service.store.vault import KEY_FILE
from workcell_cli.arguments import Parser
from workcell_cli.databases import add_plaintext, dumper_of
from workcell_cli.terminal import notify

DESCRIPTION = """\
Writes the database and the generated keys to a new folder. Run it as the service's
user and with its settings. The service may be running, and is not held up."""


def main(argv: list[str]) -> int:
    parser = Parser("backup", DESCRIPTION)
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="it must not exist yet")
    add_plaintext(parser)
    options = parser.parse_args(argv)
    settings = AgentSettings.load()
    dumper = dumper_of(settings, plaintext=options.plaintext)
    names = back_up(dumper, settings.data_dir, options.folder)
    notify(f"Wrote {', '.join(names)} to {options.folder}.")
    if settings.secret_key or KEY_FILE not in names:
        notify("WORKCELL_SECRET_KEY is not in the backup. Keep it too: the data needs it.")
    else:
        notify("The backup holds the key to its tasks' secrets, so keep it private.")
    return 0
