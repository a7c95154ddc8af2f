"""The service runs a sandbox on the runtime that WORKCELL_RUNTIME names, or not at all."""

import json
from contextlib import contextmanager

import pytest

from tests.kubernetes.driver.support import is_empty, refusal_to_serve, service_in
from tests.support.sandboxes import create, refused
from tests.support.services import eventually

pytestmark = pytest.mark.slow


@contextmanager
def runtime_class(cluster, prefix, handler):
    name = f"{prefix}-{cluster.namespace}"
    kind = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass"}
    manifest = kind | {"metadata": {"name": name}, "handler": handler}
    cluster.kubectl("create", "-f", "-", input=json.dumps(manifest))
    try:
        yield name
    finally:
        cluster.kubectl("delete", "runtimeclass", name)


async def test_one_that_the_cluster_lacks_is_named(cluster, tmp_path):
    said = await refusal_to_serve(cluster, tmp_path, WORKCELL_RUNTIME="missing")
    assert 'RuntimeClass "missing" not found' in said
    await eventually(lambda: is_empty(cluster))


async def test_one_whose_handler_the_node_lacks_is_named(cluster, tmp_path):
    with runtime_class(cluster, "kata", "missing") as name:
        said = await refusal_to_serve(cluster, tmp_path, WORKCELL_RUNTIME=name)
    assert 'no runtime for "missing"' in said
    await eventually(lambda: is_empty(cluster))


async def test_one_that_has_only_gvisors_name_runs_no_command(cluster, tmp_path):
    with runtime_class(cluster, "gvisor", "isolated") as name:
        async with service_in(cluster, tmp_path, WORKCELL_RUNTIME=name) as (_, stub):
            with refused("FAILED_PRECONDITION", "RUNTIME_NOT_IN_USE") as error:
                await create(stub)
    assert "a kernel that is not gVisor" in error.message
