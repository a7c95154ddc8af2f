"""What Helm makes of the chart. These tests need no cluster."""

import json
import os
import re
import subprocess

import pytest
import yaml

from agent_service.settings import AgentSettings
from sandbox_service.drivers.kubernetes import canary_program, manifests, pod
from sandbox_service.settings import SandboxSettings
from tests.support.services import ROOT

pytestmark = pytest.mark.slow
CHART = ROOT / "deploy/helm/workcell"
GUIDE = (ROOT / "docs/operate/kubernetes.md").read_text()
FIRST_VALUES = yaml.safe_load(re.search(r"```yaml\n(.*?)```", GUIDE, re.DOTALL)[1])
VOLUME = {
    "volumes": [{"name": "rules", "configMap": {"name": "rules"}}],
    "volumeMounts": [{"name": "rules", "mountPath": "/rules"}],
}
EVERYTHING = {
    "image": {"pullSecrets": ["registry"]},
    "postgres": {"caSecretName": "a", "clientSecretName": "b", "urlSecret": {"name": "c"}},
    "temporal": {"caSecretName": "d", "clientSecretName": "e"},
    "agent": {"strategy": "RollingUpdate", **VOLUME},
    "autoscaling": {"enabled": True},
    "sandboxService": {"previewUrl": "https://*.p$(INDEX).example.net", **VOLUME},
    "sandboxes": {
        "pullSecrets": ["one", "two"],
        "runtimeClassName": "gvisor",
        "nodeSelector": {"pool": "sandboxes"},
        "tolerations": [{"key": "sandboxes", "operator": "Exists"}],
    },
    "podMonitor": {"enabled": True},
}
PLAIN = {"tls": {"secretName": "", "plaintext": True}, "temporal": {"tls": False}}


@pytest.fixture
def helm(tmp_path):
    """Runs it with the guide's first values, and these over them."""

    def run(action, values):
        (tmp_path / "first.json").write_text(json.dumps(FIRST_VALUES))
        argv = ["helm", *action, CHART, "--namespace=prod", "--values=first.json", "--values=-"]
        given = json.dumps(values)
        return subprocess.run(argv, input=given, cwd=tmp_path, capture_output=True, text=True)

    return run


@pytest.fixture
def render(helm):
    def run(values):
        ended = helm(["template", "workcell"], values)
        assert ended.returncode == 0, ended.stderr
        found = filter(None, yaml.safe_load_all(ended.stdout))
        return {f"{each['kind']}/{each['metadata']['name']}": each for each in found}

    return run


def pod_of(rendered, service):
    name = {"agent": "Deployment/workcell-agent", "sandbox": "StatefulSet/workcell-sandbox"}
    return rendered[name[service]]["spec"]["template"]["spec"]


@pytest.fixture
def settings_of(monkeypatch):
    """As that service would read them."""

    def load(rendered, service):
        kind = {"agent": AgentSettings, "sandbox": SandboxSettings}[service]
        given = {
            e["name"]: e.get("value", "x")
            for e in pod_of(rendered, service)["containers"][0]["env"]
        }
        known = set(map(kind.variable, kind.model_fields))
        assert {name for name in given if name.startswith("WORKCELL_")} <= known
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", given | {"WORKCELL_ENV_FILE": os.devnull})
            return kind.load()

    return load


@pytest.mark.parametrize("values", [{}, EVERYTHING, PLAIN], ids=["guide", "everything", "plain"])
def test_it_passes_lint_and_each_service_gets_settings_and_files_that_exist(
    helm, render, settings_of, values
):
    linted = helm(["lint", "--strict"], values)
    assert linted.returncode == 0, linted.stdout
    rendered = render(values)

    for service in ("agent", "sandbox"):
        assert bool(settings_of(rendered, service).tls_cert) is (values is not PLAIN)
        [container] = (spec := pod_of(rendered, service))["containers"]
        mounts = {each["mountPath"]: each["name"] for each in container["volumeMounts"]}
        assert {*mounts.values()} == {each["name"] for each in spec["volumes"]} | {"data"}
        paths = (each.get("value", "") for each in container["env"])
        assert {os.path.dirname(p) for p in paths if p.startswith("/etc/workcell")} <= mounts.keys()


def test_every_value_in_the_guide_is_one_that_the_chart_has(render):
    for block in re.findall(r"```yaml\n(.*?)```", GUIDE, re.DOTALL):
        if "rules" not in (values := yaml.safe_load(block)):  # which are the adapter's
            assert render(values)


def test_settings_arrive_as_they_were_meant(render, settings_of):
    own = {
        "WORKCELL_MAX_MEMORY_BYTES": 64 * 1024**3,
        "WORKCELL_EGRESS_HOSTS": ["a.example", "*.b.example"],
        "WORKCELL_POOL_SIZE": 0,
        "WORKCELL_CHECKPOINT_OVERLAYS": False,
    }
    both = {"WORKCELL_TENANT_LIMITS": {"acme": {"sandboxes": 3}}}
    rendered = render(EVERYTHING | {"settings": both, "sandboxService": {"settings": own}})
    sandbox = settings_of(rendered, "sandbox")

    assert sandbox.max_memory_bytes == 64 * 1024**3 and sandbox.pool_size == 0
    assert sandbox.egress_hosts == ["a.example", "*.b.example"] and not sandbox.checkpoint_overlays
    assert sandbox.kubernetes_tolerations == EVERYTHING["sandboxes"]["tolerations"]
    assert sandbox.kubernetes_pull_secrets == ["one", "two"]
    assert settings_of(rendered, "agent").limits_of("acme").sandboxes == 3


def test_a_services_own_setting_overrides_a_common_one_even_with_zero(render, settings_of):
    common, own = {"WORKCELL_TRACE_CONTENT": True}, {"WORKCELL_TRACE_CONTENT": False}
    rendered = render({"settings": common, "agent": {"settings": own}})

    assert settings_of(rendered, "agent").trace_content is False


def test_it_makes_no_secret_and_a_sandbox_service_gets_only_its_own_token(render):
    rendered = render(EVERYTHING)
    [container] = pod_of(rendered, "sandbox")["containers"]
    secret = [each["name"] for each in container["env"] if "secretKeyRef" in str(each)]

    assert secret == ["WORKCELL_SANDBOX_TOKEN"] and "envFrom" not in container
    assert not any(name.startswith("Secret/") for name in rendered)
    assert pod_of(rendered, "agent")["automountServiceAccountToken"] is False


def test_plain_text_between_the_services_leaves_the_servers_their_tls(render, settings_of):
    rendered = render({"tls": PLAIN["tls"]})
    [container] = pod_of(rendered, "agent")["containers"]

    assert {"name": "PGSSLMODE", "value": "verify-full"} in container["env"]
    assert settings_of(rendered, "agent").temporal_tls


def test_a_draining_service_keeps_its_address_and_is_off_the_list(render, settings_of):
    rendered = render({"sandboxService": {"replicas": 3, "draining": 1}})

    listed = settings_of(rendered, "agent").sandbox_services
    assert listed == [f"workcell-sandbox-{n}.prod.svc:50052" for n in (0, 1)]
    assert "Service/workcell-sandbox-2" in rendered


def test_an_upgrade_leaves_the_number_of_replicas_to_the_autoscaler(render):
    rendered = render({"autoscaling": {"enabled": True}})
    [metric] = rendered["HorizontalPodAutoscaler/workcell-agent"]["spec"]["metrics"]

    assert "replicas" not in rendered["Deployment/workcell-agent"]["spec"]
    assert metric["external"]["target"]["averageValue"] == "35000m"


def test_the_network_policies_let_only_the_drivers_canaries_talk(render):
    rendered = render({})
    closed = rendered["NetworkPolicy/workcell-deny-all"]["spec"]
    canaries = rendered["NetworkPolicy/workcell-canaries"]["spec"]

    assert closed == {"podSelector": {}, "policyTypes": ["Ingress", "Egress"]}
    assert canaries["podSelector"] == {"matchLabels": {pod.ROLE_LABEL: manifests.CANARY}}
    for [rule] in (canaries["ingress"], canaries["egress"]):
        assert rule["ports"] == [{"protocol": "TCP", "port": canary_program.PORT}]


@pytest.mark.parametrize(
    ("values", "said"),
    [
        ({"image": {"name": ""}}, "/image/name"),
        ({"temporal": {"address": "https://temporal:7233"}}, "/temporal/address"),
        ({"agent": {"replica": 3}}, "'replica' not allowed"),
        ({"postgres": {"sslMode": "prefer"}}, "verify-full"),
        ({"tls": {"secretName": ""}}, "tls.plaintext=true"),
        ({"tls": {"plaintext": True}}, "Set either"),
        ({"temporal": {"tls": False, "caSecretName": "ca"}}, "would not be used"),
        ({"sandboxes": {"namespace": "prod"}}, "must not be the release's"),
        ({"sandboxService": {"draining": 2}}, "no sandbox could start"),
        ({"sandboxService": {"previewUrl": "https://*.example.net"}}, "$(INDEX)"),
        ({"autoscaling": {"minReplicas": 11}}, "maxReplicas"),
        ({"settings": {"OPENROUTER_API_KEY": "hidden"}}, "is a secret"),
        ({"settings": {"WORKCELL_DRIVER": "docker"}}, "The chart sets WORKCELL_DRIVER"),
    ],
)
def test_bad_values_are_refused_with_the_cause(helm, values, said):
    ended = helm(["template", "workcell"], values)

    assert ended.returncode and said in ended.stderr and "hidden" not in ended.stderr
