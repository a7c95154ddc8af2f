"""How WORKCELL_TENANT_LIMITS is read."""

import os
import re

import pytest

from tests.support.services import ROOT
from workcell._tenant_limits import TenantLimits
from workcell.errors import ConfigurationError
from workcell.settings import Settings


def load_limits(monkeypatch, text):
    monkeypatch.setenv("WORKCELL_ENV_FILE", os.devnull)
    monkeypatch.setenv("WORKCELL_TENANT_LIMITS", text)
    return Settings.load()


def test_a_tenants_entry_builds_on_the_shared_one(monkeypatch):
    (example,) = re.findall(
        r"WORKCELL_TENANT_LIMITS='(.*)'", (ROOT / "docs/operate/tenants.md").read_text()
    )
    settings = load_limits(monkeypatch, example)

    assert settings.limits_of("acme") == TenantLimits(daily_usd=500, running_tasks=4)
    assert settings.limits_of("other") == TenantLimits(daily_usd=20, running_tasks=4)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("50", "object"),
        ("{acme}", "Invalid JSON"),
        ('{"Acme": {}}', "Acme"),
        ('{"acme": {"daily": 1}}', "acme: daily"),
        ('{"acme": {"daily_usd": -1}}', "acme: daily_usd"),
        ('{"acme": {"daily_usd": NaN}}', "acme: daily_usd"),
    ],
)
def test_a_mistake_in_the_limits_is_named(monkeypatch, text, cause):
    with pytest.raises(ConfigurationError, match=f"WORKCELL_TENANT_LIMITS is not valid.*{cause}"):
        load_limits(monkeypatch, text)
