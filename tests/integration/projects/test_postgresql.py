"""A real database for the checks and the agent, as guides/projects.md starts it."""

import shlex

import pytest

from tests.integration.docs.support import DOCS, code_blocks
from tests.integration.verification.support import assert_verdict, write
from tests.support.stack import DONE, bash, workspace

pytestmark = pytest.mark.slow

PSQL = "psql -h localhost -d postgres -v ON_ERROR_STOP=1 -At"


async def test_postgresql_runs_beside_a_setup_that_has_secrets(online):
    [example] = (text for _, text in code_blocks(DOCS / "guides/projects.md") if "initdb" in text)
    *_, package, _, command, ready = shlex.split(example.replace("\\\n", ""))
    task = await online.run(
        [bash(f"{PSQL} -c 'select 6 * 7'"), write({"migration.sql": "create table a ();"}), DONE],
        workspace=workspace({"migration.sql": "create tabel a ();"}),
        sandbox={"packages": [package]},
        services=[{"command": command, "ready": ready}],
        setup=['test -n "$KEY"'],
        setup_secrets={"KEY": "only-for-the-set-up"},
        checks=[f"{PSQL} -f migration.sql"],
        max_check_rounds=1,
    )

    result = assert_verdict(task, "verified")
    assert 'syntax error at or near "tabel"' in result.checks[0].before.output
    assert result.trace[0].output == "42" and result.patch.changed_files == ["migration.sql"]
