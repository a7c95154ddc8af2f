"""For the commands that reach the agent service's database themselves."""

from typing import TYPE_CHECKING

from agent_service.settings import AgentSettings
from workcell.errors import ConfigurationError
from workcell_cli.arguments import Parser

if TYPE_CHECKING:
    from agent_service.store.postgres.database import PostgresDatabase


def add_plaintext(parser: Parser) -> None:
    parser.add_argument(
        "--plaintext", action="store_true", help="reach PostgreSQL on another machine without TLS"
    )


def postgres_of(settings: AgentSettings, *, plaintext: bool) -> "PostgresDatabase | None":
    """None on one machine."""
    if not settings.database_url:
        return None
    try:
        from agent_service.store.postgres.database import PostgresDatabase
    except ImportError:
        raise ConfigurationError("WORKCELL_DATABASE_URL needs the extra `cluster`.") from None
    url = settings.database_url.get_secret_value()
    return PostgresDatabase(url, connections=1, ca=settings.tls_ca, plaintext=plaintext)
