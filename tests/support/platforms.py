"""The platform that sandboxes run on, which the environment chooses as it does for the service.

The contract suite (`pytest -m contract`) goes past the service only through `PLATFORM`.
"""

import json
import os
import subprocess
from contextlib import closing, suppress
from pathlib import Path

import docker
import pytest
from docker.errors import APIError

from sandbox_service.drivers.base import FEATURES
from sandbox_service.drivers.docker.driver import NAME_PREFIX, DockerDriver
from sandbox_service.drivers.docker.podman import is_podman

# The only settings that the services under test inherit.
VARIABLES = {
    name: value
    for name, value in os.environ.items()
    if name in ("WORKCELL_DRIVER", "WORKCELL_RUNTIME") or name.startswith("WORKCELL_KUBERNETES_")
}
DRIVER = VARIABLES.get("WORKCELL_DRIVER", "docker")
IS_GVISOR = VARIABLES.get("WORKCELL_RUNTIME", "").startswith(("runsc", "gvisor"))


class DockerPlatform:
    """Docker and Podman. A service is known by its data folder."""

    new_driver = DockerDriver
    features = FEATURES  # Its driver refuses a spec that asks for any other.
    filters_network = False  # If it does, a sandbox has an interface, which leads nowhere.
    has_overlays = True  # Otherwise every checkpoint is an archive, whatever the setting.

    def publish(self, image):
        """Makes an image of the local engine's available to sandboxes."""

    def containers(self, data_dir):
        """Their names, each of which has its sandbox's id in it."""
        with closing(docker.from_env()) as client:
            found = client.api.containers(all=True, filters=self._of(data_dir))
        return [container["Names"][0] for container in found]

    def storage(self, data_dir):
        """The names of whatever else it keeps there, each with its sandbox's or checkpoint's id."""
        with closing(docker.from_env()) as client:
            found = client.api.volumes(self._of(data_dir))
        return [volume["Name"] for volume in found["Volumes"] or []]

    def remove_container(self, sandbox_id):
        """Behind the service's back. Podman logs a forced removal as it does a shutdown."""
        with closing(docker.from_env()) as client:
            if is_podman(client.info()):
                client.api.kill(NAME_PREFIX + sandbox_id)
            else:
                client.api.remove_container(NAME_PREFIX + sandbox_id, v=True, force=True)

    def clear(self, data_dir):
        """Claimed sandboxes and checkpoints outlive their service."""
        with closing(docker.from_env()) as client:
            # The engine refuses while it is itself removing one.
            for name in self.containers(data_dir):
                with suppress(APIError):
                    client.api.remove_container(name.removeprefix("/"), v=True, force=True)
            for name in self.storage(data_dir):
                with suppress(APIError):
                    client.api.remove_volume(name, force=True)

    def _of(self, data_dir):
        return {"label": f"workcell.data-dir={os.path.realpath(data_dir)}"}


class KubernetesPlatform:
    """The cluster that KUBECONFIG names, with kubectl on the PATH."""

    features = frozenset({"memory_bytes", "cpus", "processes"})
    filters_network = VARIABLES.get("WORKCELL_KUBERNETES_NETWORK") != "cut"
    has_overlays = False

    def __init__(self, namespace=None):
        self.namespace = namespace or VARIABLES["WORKCELL_KUBERNETES_NAMESPACE"]

    def new_driver(self, instance, settings):
        from sandbox_service.drivers.kubernetes.driver import KubernetesDriver

        return KubernetesDriver(instance, settings)

    def publish(self, image):
        """Only the cluster of scripts/kube takes images this way."""
        subprocess.run([Path(__file__).parents[2] / "scripts/kube", "load", image], check=True)

    def kubectl(self, *arguments, **options):
        command = ["kubectl", "--namespace", self.namespace, *arguments]
        return subprocess.check_output(command, text=True, **options)

    def pods(self, data_dir):
        """Those of its sandboxes."""
        found = self.kubectl("get", "pods", "-l", "workcell.dev/sandbox", "-o", "json")
        return [
            pod
            for pod in json.loads(found)["items"]
            if pod["metadata"]["annotations"]["workcell.dev/data-dir"] == os.path.realpath(data_dir)
            and pod["metadata"].get("deletionGracePeriodSeconds") != 0
        ]

    def containers(self, data_dir):
        pods = self.pods(data_dir)
        return [pod["metadata"]["name"] for pod in pods if pod["status"]["phase"] != "Succeeded"]

    def storage(self, data_dir):
        return [path.name for path in Path(data_dir).glob("*/paused/*")]

    def remove_container(self, sandbox_id):
        selector = f"workcell.dev/sandbox={sandbox_id}"
        self.kubectl("delete", "pods,jobs", "-l", selector, "--force", "--ignore-not-found")

    def clear(self, data_dir):
        for pod in self.pods(data_dir):
            self.remove_container(pod["metadata"]["labels"]["workcell.dev/sandbox"])


PLATFORM = {"docker": DockerPlatform, "kubernetes": KubernetesPlatform}[DRIVER]()


def needs(*features):
    """Marks a test that asks for what some drivers refuse."""
    lacking = {*features} - PLATFORM.features
    return pytest.mark.skipif(bool(lacking), reason=f"This driver has no {', '.join(lacking)}.")
