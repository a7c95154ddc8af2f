import shutil

import pytest

from agent_service.store import Store
from agent_service.store.sqlite.database import SqliteDatabase
from agent_service.store.vault import Vault


@pytest.fixture(scope="session")
async def empty_database(tmp_path_factory):
    path = tmp_path_factory.mktemp("empty") / "empty.sqlite"
    database = SqliteDatabase(path, 0)
    await database.migrate()
    await database.close()
    return path


@pytest.fixture
async def store(empty_database, tmp_path):
    database = SqliteDatabase(shutil.copy(empty_database, tmp_path / "store.sqlite"), 0)
    yield Store(database, Vault("key"))
    await database.close()
