"""The service proves that pods are confined, or does not serve."""

import pytest

from tests.kubernetes.driver.support import (
    OPEN_NETWORK,
    is_empty,
    new_namespace,
    refusal_to_serve,
    service_in,
)
from tests.support.sandboxes import create
from tests.support.services import BUSYBOX_IMAGE, eventually

pytestmark = pytest.mark.slow

DENY_ALL = """{"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy",
  "metadata": {"name": "deny"}, "spec": {"policyTypes": ["Ingress", "Egress"],
  "podSelector": {"matchLabels": {"workcell.dev/role": "sandbox"}}}}"""
CUT = OPEN_NETWORK | {"WORKCELL_KUBERNETES_NETWORK": "cut"}


async def test_a_policy_that_the_cluster_ignores_is_found_out(cluster, tmp_path):
    cluster.kubectl("create", "-f", "-", input=DENY_ALL)
    said = await refusal_to_serve(cluster, tmp_path, **OPEN_NETWORK)
    assert "can reach another pod" in said and "WORKCELL_KUBERNETES_NETWORK=cut" in said
    await eventually(lambda: is_empty(cluster))


async def test_on_that_cluster_the_network_can_be_cut(tmp_path):
    with new_namespace("privileged") as cluster:
        async with service_in(cluster, tmp_path, **CUT) as (_, stub):
            box = await create(stub, image=BUSYBOX_IMAGE)
            assert await box.output("tail -n +2 /proc/net/route") == ""
            interfaces_up = await box.output("grep -l '[13579bdf]$' /sys/class/net/*/flags")
            assert interfaces_up == "/sys/class/net/lo/flags\n"
            assert b"not permitted" in (await box.run("ip link set eth0 up")).stderr
        await eventually(lambda: is_empty(cluster))


async def test_a_namespace_that_forbids_the_cut_is_named(cluster, tmp_path):
    assert "violates PodSecurity" in await refusal_to_serve(cluster, tmp_path, **CUT)


async def test_a_process_limit_far_above_the_ceiling_counts_as_none(cluster, tmp_path):
    said = await refusal_to_serve(cluster, tmp_path, WORKCELL_MAX_PROCESSES=256)
    assert "512 processes and more" in said and "podPidsLimit" in said
