import pytest

from agent_service.store import Store
from agent_service.store.sqlite.database import SqliteDatabase
from agent_service.store.vault import Vault


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def address(request, tmp_path):
    """Of an empty database."""
    if request.param == "sqlite":
        return tmp_path / "workcell.sqlite"
    return request.getfixturevalue("postgres").new_database()


@pytest.fixture
async def connect(address):
    """Opens the database once more, as another process would."""
    opened = []

    def once_more():
        from agent_service.store.postgres.database import PostgresDatabase

        opened.append(
            PostgresDatabase(address, 8) if isinstance(address, str) else SqliteDatabase(address)
        )
        return opened[-1]

    yield once_more
    for database in opened:
        await database.close()


@pytest.fixture
async def database(connect):
    await (database := connect()).migrate()
    return database


@pytest.fixture
def store(database):
    return Store(database, Vault("key"))
