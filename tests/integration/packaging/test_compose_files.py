"""What the compose files say, without Compose."""

import re

import pytest

from agent_service.settings.model import ModelSettings
from sandbox_service.egress.settings import EgressSettings
from tests.support.services import ROOT
from workcell.settings import Settings

# A folder that would have to be mounted, and a client that the image doesn't have.
NOT_PASSED_ON = {"prompts_dir", "model_client"}


def test_the_agent_is_given_every_setting_of_its_models_and_the_sidecar_none():
    sandbox, _, agent = (ROOT / "docker-compose.yml").read_text().partition("\nservices:")
    fields = ModelSettings.model_fields.keys() - Settings.model_fields.keys() - NOT_PASSED_ON
    names = set(map(ModelSettings.variable, fields))

    assert names <= set(re.findall(r"^ +(\w+):$", agent, re.MULTILINE))
    assert not [name for name in names if name in sandbox.partition("x-sandbox:")[2]]


def test_the_sidecar_is_given_every_setting_of_the_gate_and_both_services_the_proxy():
    shared, _, agent = (ROOT / "docker-compose.yml").read_text().partition("\nservices:")
    sandbox = shared.partition("x-sandbox:")[2]
    fields = EgressSettings.model_fields.keys() - Settings.model_fields.keys()

    assert set(map(EgressSettings.variable, fields)) <= set(re.findall(r"(\w+):", sandbox))
    assert "HTTPS_PROXY:" in shared and "<<: *proxy" in sandbox and "<<: *proxy" in agent


@pytest.mark.parametrize("name", ["docker-compose.yml", "docker-compose.cluster.yml"])
def test_no_image_is_left_to_be_the_latest(name):
    images = re.findall(r"^ +image: (\S+)", (ROOT / name).read_text(), re.MULTILINE)

    assert [image for image in images if not re.search(r":\D*\d", image)] == []
