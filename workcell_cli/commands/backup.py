"""`workcell backup` and `workcell restore`."""

from pathlib import Path

from agent_service.settings import AgentSettings
from agent_service.store import backup as backups
from agent_service.store.sqlite.dump import SqliteDumper
from agent_service.store.vault import KEY_FILE
from workcell_cli.arguments import Parser
from workcell_cli.databases import add_plaintext, postgres_of
from workcell_cli.terminal import notify

BACKUP = """\
Writes the database and the generated keys to a new folder. Run it as the service's
user and with its settings. The service may be running, and is not held up."""
RESTORE = """\
Fills an empty data folder, or a cluster's empty database, from a backup. Run it as
the service's user and with its settings, and then start the service."""


def backup(argv: list[str]) -> int:
    settings, dumper, folder = _prepare(Parser("backup", BACKUP), "it must not exist yet", argv)
    names = backups.back_up(dumper, settings.data_dir, folder)
    notify(f"Wrote {', '.join(names)} to {folder}.")
    if settings.secret_key or KEY_FILE not in names:
        notify("WORKCELL_SECRET_KEY is not in the backup. Keep it too: the data needs it.")
    else:
        notify("The backup holds the key to its tasks' secrets, so keep it private.")
    return 0


def restore(argv: list[str]) -> int:
    settings, dumper, folder = _prepare(Parser("restore", RESTORE), "from `workcell backup`", argv)
    names = backups.restore(dumper, settings.data_dir, folder)
    notify(f"Restored {', '.join(names)}. Unfinished tasks go on when the service starts.")
    if KEY_FILE not in names:
        notify("Start it with the WORKCELL_SECRET_KEY that it had.")
    return 0


def _prepare(
    parser: Parser, folder_help: str, argv: list[str]
) -> tuple[AgentSettings, backups.Dumper, Path]:
    parser.add_argument("folder", type=Path, metavar="FOLDER", help=folder_help)
    add_plaintext(parser)
    options = parser.parse_args(argv)
    settings = AgentSettings.load()
    if database := postgres_of(settings, plaintext=options.plaintext):
        from agent_service.store.postgres.dump import PostgresDumper

        return settings, PostgresDumper(database), options.folder
    return settings, SqliteDumper(settings.data_dir, settings.disk_reserve_bytes), options.folder
