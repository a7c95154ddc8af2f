"""Services in namespaces of their own, on the cluster of scripts/kube."""

import asyncio
import os
import secrets
import subprocess
from contextlib import contextmanager
from pathlib import Path

from tests.support.platforms import KubernetesPlatform
from tests.support.sandboxes import private_service
from tests.support.services import ServiceProcess

# The cluster's default runtime has an open network, and policies are ignored.
OPEN_NETWORK = {"WORKCELL_RUNTIME": ""}


@contextmanager
def new_namespace(level="restricted"):
    """It admits only pods that meet this Pod Security level."""
    cluster = KubernetesPlatform(f"driver-{secrets.token_hex(4)}")
    cluster.kubectl("create", "namespace", cluster.namespace)
    try:
        label = f"pod-security.kubernetes.io/enforce={level}"
        cluster.kubectl("label", "namespace", cluster.namespace, label)
        yield cluster
    finally:
        cluster.kubectl("delete", "namespace", cluster.namespace, "--wait=false")


def service_in(cluster, data_dir, **variables):
    return private_service(data_dir, WORKCELL_KUBERNETES_NAMESPACE=cluster.namespace, **variables)


def lasting_service_in(cluster, data_dir, **variables):
    variables |= {"WORKCELL_KUBERNETES_NAMESPACE": cluster.namespace, "WORKCELL_POOL_SIZE": 0}
    return ServiceProcess("sandbox_service", data_dir, **variables)


async def refusal_to_serve(cluster, data_dir, **variables):
    """The last words of a service that must not start."""
    service = lasting_service_in(cluster, data_dir, **variables)
    try:
        await service.start()
    except AssertionError:
        assert await service.process.wait() == 2, service.log()
        return service.log().splitlines()[-1]
    await service.stop()
    raise AssertionError("It serves.")


def pod_of(cluster, service, box):
    pods = cluster.pods(service.data_dir)
    [pod] = [pod for pod in pods if box.id in pod["metadata"]["name"]]
    return pod


def kill_guest(pod):
    """Through the node's containerd, whose socket scripts/kube keeps beside the kubeconfig."""
    [guest] = [each for each in pod["status"]["containerStatuses"] if each["name"] == "guest"]
    socket = Path(os.environ["KUBECONFIG"]).with_name("containerd.sock")
    kill = ["tasks", "kill", "--signal=KILL", guest["containerID"].removeprefix("containerd://")]
    subprocess.run(["ctr", "--address", socket, "--namespace=k8s.io", *kill], check=True)


async def workloads(cluster):
    return (await asyncio.to_thread(cluster.kubectl, "get", "jobs,pods", "-o", "name")).split()


async def is_empty(cluster):
    return not await workloads(cluster)
