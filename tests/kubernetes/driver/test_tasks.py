"""What a task needs of its pods beyond the contract suite."""

import pytest

from tests.kubernetes.driver.support import new_namespace
from tests.support.registry import AUTHORIZATION, registry_in
from tests.support.stack import DONE, running_stack, workspace
from tests.support.web import THROUGH_THE_GATE

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with registry_in(tmp_path_factory.mktemp("registry")) as started:
        yield started


@pytest.fixture(scope="module")
async def stack(registry, tmp_path_factory):
    with new_namespace() as cluster:
        variables = {
            "WORKCELL_KUBERNETES_NAMESPACE": cluster.namespace,
            "WORKCELL_POOL_SIZE": 0,
            "WORKCELL_EGRESS_PRIVATE_ADDRESSES": "127.0.0.1",
            "SSL_CERT_FILE": registry.folder / "ca.pem",
        }
        async with running_stack(tmp_path_factory.mktemp("tasks"), variables) as running:
            yield running


async def test_a_set_up_trusts_the_gate_which_adds_its_credential(stack, registry):
    task = await stack.run(
        [DONE],
        setup=[f"curl -fsSO {registry.url}/page.html"],
        setup_allowed_hosts=["localhost"],
        credentials=[{"host": "localhost", "value": AUTHORIZATION}],
        sandbox={"env": THROUGH_THE_GATE},
    )
    task.assert_succeeded()
    assert registry.requests[-1].headers["Authorization"] == AUTHORIZATION


async def test_a_toolchain_that_only_the_manifests_ask_for_is_refused_with_the_cure(stack):
    files = {"go.mod": "module example.test/m\n\ngo 1.22\n", "main.go": "package main\n"}
    task = await stack.run([DONE], workspace=workspace(files), detect_setup=True)
    error = task.result.error
    assert error.reason == "SANDBOX_REFUSED"
    assert "By its manifests, the project asks for go" in error.message
    assert "Build an image" in error.message
