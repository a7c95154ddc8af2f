"""The cluster's compose file, as Compose reads it. `make test-compose-cluster` starts it."""

import json
import os
import subprocess

import pytest

from agent_service.dispatch.cluster.backend import ClusterBackend
from agent_service.settings import AgentSettings
from tests.support.services import ROOT, clean_environment

pytestmark = pytest.mark.slow
SECRETS = {"WORKCELL_TOKEN": "token", "WORKCELL_SECRET_KEY": "key", "POSTGRES_PASSWORD": "password"}


def read(*options, **variables):
    has_plugin = not subprocess.run(
        ["docker", "compose", "version"], capture_output=True
    ).returncode
    program = ["docker", "compose"] if has_plugin else ["docker-compose"]
    files = ["--env-file", os.devnull, "-f", ROOT / "docker-compose.cluster.yml"]
    return subprocess.run(
        [*program, *files, *options, "config", "--format", "json"],
        env=clean_environment(**variables),
        capture_output=True,
        text=True,
    )


def test_each_replica_has_its_own_sidecar_and_settings_that_a_cluster_accepts():
    config = read(**SECRETS)
    assert config.returncode == 0, config.stderr
    services, folders, ports = json.loads(config.stdout)["services"], set(), []

    for agent in (services["agent"], services["agent-2"]):
        address = agent["command"][agent["command"].index("--sandbox") + 1]
        sidecar, given = services[address.partition(":")[0]], agent["environment"]
        names = ("database_url", "temporal_address", "token", "secret_key")
        settings = AgentSettings(**{name: given[AgentSettings.variable(name)] for name in names})

        assert (
            ClusterBackend(settings, address, plaintext=True).database.name
            == "workcell at postgres"
        )
        assert sidecar["environment"]["WORKCELL_TOKEN"] == given["WORKCELL_TOKEN"]
        [previews] = sidecar["ports"]
        assert sidecar["environment"]["WORKCELL_PREVIEW_URL"].endswith(f":{previews['published']}")
        [folder] = [volume["source"] for volume in agent["volumes"]]
        assert [v["source"] for v in sidecar["volumes"] if v["target"] == "/data"] == [folder]
        folders.add(folder)
    for service in services.values():
        ports += [(port["host_ip"], port["published"]) for port in service.get("ports", ())]

    assert len(folders) == 2 and len(set(ports)) == len(ports) == 6
    assert {host for host, _ in ports} == {"127.0.0.1"}


def test_backups_are_made_with_the_servers_own_programs():
    config = read("--profile", "backup", **SECRETS)
    assert config.returncode == 0, config.stderr
    services = json.loads(config.stdout)["services"]
    backup = services["backup"]

    assert backup["build"]["args"]["BASE_IMAGE"] == services["postgres"]["image"]
    assert backup["environment"] == services["agent"]["environment"]
    assert list(backup["depends_on"]) == ["postgres"] and not backup.get("ports")


@pytest.mark.parametrize("missing", SECRETS)
def test_no_secret_has_a_default(missing):
    config = read(**SECRETS | {missing: ""})

    assert config.returncode and missing in config.stderr
