"""Which links to PostgreSQL get verified TLS. Nothing here connects."""

import pytest
from psycopg.conninfo import conninfo_to_dict

from agent_service.store.postgres.database import tls_parameters


@pytest.mark.parametrize(
    ("url", "variables", "verified"),
    [
        ("db.test/name", {}, True),
        ("192.0.2.1/name", {}, True),
        ("localhost,db.test/name", {}, True),
        ("localhost/name?hostaddr=192.0.2.1", {}, True),
        ("/name", {"PGHOST": "db.test"}, True),
        ("/name?service=elsewhere", {}, True),
        ("localhost/name", {}, False),
        ("[::1]/name", {}, False),
        ("/name?host=/run/postgresql", {}, False),
        ("db.test/name?sslmode=disable", {}, False),
        ("db.test/name", {"PGSSLMODE": "require"}, False),
    ],
)
def test_another_machine_is_verified_unless_the_operator_chose(
    url, variables, verified, monkeypatch
):
    monkeypatch.setattr("os.environ", variables)
    given = conninfo_to_dict(f"postgresql://{url}")

    assert (
        tls_parameters(given, None, plaintext=False).get("sslmode") == "verify-full"
    ) == verified
    assert tls_parameters(given, None, plaintext=True) == {}
