"""The schema, on both databases."""

import asyncio
import re

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.operations import Operations
from alembic.script import ScriptDirectory
from sqlalchemy import inspect, text

from agent_service.store import schema
from tests.support.services import ROOT
from workcell.errors import ConfigurationError


async def migrate_again(database, revision, *its_tables):
    scripts = ScriptDirectory(ROOT / "agent_service/store/migrations")
    migration = scripts.get_revision(revision).module

    def transaction(connection):
        schema.metadata.drop_all(connection, its_tables)
        with Operations.context(MigrationContext.configure(connection)):
            migration.upgrade()

    await database.run(transaction)


@pytest.mark.filterwarnings("ignore:Did not recognize type 'vector'")
async def test_the_migrations_make_the_schema(database):
    def differences(connection):
        options = {"include_name": lambda name, *_: not re.search("_fts|ballast", name or "")}
        return compare_metadata(
            MigrationContext.configure(connection, opts=options), schema.metadata
        )

    def primary_keys(connection):
        found = inspect(connection).get_pk_constraint
        return {name: found(name)["constrained_columns"] for name in schema.metadata.tables}

    assert await database.run(differences) == []
    assert await database.run(primary_keys) == {
        name: table.primary_key.columns.keys() for name, table in schema.metadata.tables.items()
    }


async def test_processes_that_start_together_migrate_once(connect):
    await asyncio.gather(*(connect().migrate() for _ in range(4)))

    assert len(await connect().all(text("SELECT * FROM alembic_version"))) == 1


async def test_a_migration_that_fails_leaves_nothing(connect):
    database = connect()
    await database.change(text("CREATE TABLE inbox (somebody_elses INTEGER)"))

    with pytest.raises(ConfigurationError, match=r"inbox.* already exists"):
        await database.migrate()

    assert await database.run(lambda c: inspect(c).get_table_names()) == ["inbox"]


async def test_a_newer_database_is_refused_and_left_as_it_is(database, connect):
    await database.change(text("UPDATE alembic_version SET version_num = '9999'"))

    with pytest.raises(ConfigurationError, match="written by a newer release"):
        await connect().migrate()

    assert await database.all(text("SELECT * FROM alembic_version")) == [("9999",)]
