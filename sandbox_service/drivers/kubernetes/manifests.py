"""The Jobs that the driver makes, and all that confines their pods."""

import base64
import gzip
import hashlib
import json
import math
import secrets
from collections.abc import Sequence
from pathlib import Path

from sandbox_service.drivers import runtimes
from sandbox_service.drivers.base import ImageInfo, shared_memory_bytes
from sandbox_service.drivers.kubernetes import pod
from sandbox_service.drivers.kubernetes.api import Json
from sandbox_service.drivers.toolbox import SOURCE, pack_sources
from sandbox_service.guest import layout
from sandbox_service.guest.accounts import SANDBOX_USER, Account
from sandbox_service.guest.pod import paths, seed
from sandbox_service.instance import Instance
from sandbox_service.settings import GIB, MIB, SandboxSettings
from sandbox_service.transport import relay
from workcell._server.workdir import is_within
from workcell.sandbox import v1 as pb

# How long a pod that is evicted has for its files to be saved.
EVICTION_GRACE_SECONDS = 300
FINISHED_JOB_SECONDS = 10
# A Job that no service sees through its start ends this long after that should have.
DEADLINE_MARGIN_SECONDS = 120
HELPER_MEMORY_BYTES = 512 * MIB
# gVisor runs a pod's containers as one, so there the keeper's limits add to the commands'.
SHARED_KEEPER_CPUS, SHARED_KEEPER_MEMORY_BYTES = 0.1, 64 * MIB
HELPER_REQUESTS = {"cpu": "1m", "memory": str(16 * MIB)}
IMAGE_USER = "image-user"
CANARY = "canary"

_VOLUME, _SOURCES, _SHARED_MEMORY = "files", "sources", "shm"
_ARCHIVE = "/.workcell/sources/sources.tar.gz"
# Whatever is written to a container's termination log is published in the pod's status. It can't
# be turned off, so the guest's lies in a folder that nobody may enter.
_CLOSED = f"{layout.TOOLBOX_MOUNT}/closed"
_FILL = f"""
import os, runpy, sys, tarfile
tarfile.open({_ARCHIVE!r}).extractall({layout.TOOLBOX_MOUNT!r})
source = {layout.TOOLBOX_MOUNT + SOURCE!r}
sys.argv[1:] = [source + "/guest", {layout.TOOLBOX!r}]
runpy.run_path(source + "/fill_toolbox.py", run_name="__main__")
os.mkdir({_CLOSED!r})
open({_CLOSED!r} + "/log", "x").close()
os.chmod({_CLOSED!r}, 0)
"""
_CUT_NETWORK = Path(__file__).with_name("cut_network.py").read_text()
_VAR_TMP = "/var/tmp"
_DO_NOT_EVICT = {
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
    "karpenter.sh/do-not-disrupt": "true",
}


def program(module: str, function: str, *arguments: str) -> list[str]:
    """One of those in sandbox_service/guest/pod, on the toolbox's Python."""
    code = f"from guest.pod.{module} import {function}; {function}()"
    return [*layout.tool("python3"), "-I", "-S", "-X", "utf8", "-c", code, *arguments]


class Manifests:
    def __init__(self, instance: Instance, settings: SandboxSettings) -> None:
        """It blocks."""
        self._instance = instance
        self._settings = settings
        self._toolbox_image = settings.toolbox_image or settings.sandbox_image or ""
        self._is_gvisor = runtimes.names_gvisor(settings.runtime)
        self._lifetime = math.ceil(
            settings.kubernetes_start_timeout_seconds + DEADLINE_MARGIN_SECONDS
        )
        sources = pack_sources()
        self._sources_name = f"workcell-guest-{hashlib.sha256(sources).hexdigest()[:16]}"
        self.sources: Json = {
            "metadata": {"name": self._sources_name},
            "immutable": True,
            "binaryData": {Path(_ARCHIVE).name: base64.b64encode(gzip.compress(sources)).decode()},
        }
        """The ConfigMap with the guest's code, which all services of one release share."""

    def sandbox(
        self, sandbox_id: str, image: ImageInfo, reference: str, limits: pb.Limits, plan: seed.Plan
    ) -> Json:
        key, account = relay.new_key(), plan["account"]
        volume = {"name": _VOLUME, "mountPath": paths.VOLUME}
        # Commands get the image's values back.
        no_loader_options = {name: "" for name in image.env if name.startswith("LD_")}
        seeding = self._container(pod.SEED, reference, program("seed", "main", json.dumps(plan)))
        seeding |= {"volumeMounts": [_toolbox(), volume], "env": _env(no_loader_options)}
        keeping = program("keeper", "main", str(self._settings.paused_ttl_seconds))
        keeper = self._container(pod.KEEPER, self._toolbox_image, keeping)
        keeper["volumeMounts"] = [_toolbox(), volume]
        guest = self._container(pod.GUEST, reference, relay.guest_command(key, has_keeper=True))
        guest |= {
            "env": _env(no_loader_options | {layout.WORKDIR_VARIABLE: plan["workdir"]}),
            "volumeMounts": _guest_mounts(plan["folders"]),
            "resources": self._resources(limits),
            "terminationMessagePath": f"{_CLOSED}/log",
        }
        before = [self._filler(), seeding]
        if self._is_gvisor:
            keeper["resources"] = _helper_resources(SHARED_KEEPER_CPUS, SHARED_KEEPER_MEMORY_BYTES)
            for each in before:
                each["resources"] = guest["resources"]
        spec = self._confined(before, [keeper, guest], account)
        spec["terminationGracePeriodSeconds"] = EVICTION_GRACE_SECONDS
        spec["volumes"] = [
            *self._toolbox_volumes(),
            # The guest enforces the limit. Past this size, the node evicts the pod.
            {"name": _VOLUME, "emptyDir": {"sizeLimit": str(2 * limits.disk_bytes + GIB)}},
            {
                "name": _SHARED_MEMORY,
                "emptyDir": {
                    "medium": "Memory",
                    "sizeLimit": str(shared_memory_bytes(limits.memory_bytes)),
                },
            },
        ]
        annotations = _DO_NOT_EVICT | {pod.KEY_ANNOTATION: key}
        return self._job(sandbox_id, spec, {pod.SANDBOX_LABEL: sandbox_id}, annotations)

    def probe(self, reference: str, account: Account) -> Json:
        """It idles in the image twice: as this account, and if it may, as the image's own user."""
        idle = [*layout.tool("python3"), "-I", "-S", "-c", self._idle]
        containers = [self._container(name, reference, idle) for name in (pod.GUEST, IMAGE_USER)]
        spec = self._confined([self._filler()], containers, account)
        for each in containers:
            each["volumeMounts"] = [_toolbox()]
            del each["workingDir"]
        for field in ("runAsUser", "runAsGroup"):
            del containers[1]["securityContext"][field]
        return self._job("probe", spec | {"volumes": self._toolbox_volumes()})

    def canary(self, code: str, memory_bytes: int, node: str, *, is_confined: bool) -> Json:
        """A confined one has a sandbox's label, runtime and network."""
        container = self._container(CANARY, self._toolbox_image, ["python3", "-I", "-c", code])
        container["resources"] = _helper_resources(1, memory_bytes)
        if is_confined:
            return self._job(CANARY, self._confined([], [container], SANDBOX_USER))
        spec = self._pod([], [container], SANDBOX_USER) | {"nodeName": node}
        return self._job(CANARY, spec, {pod.ROLE_LABEL: CANARY})

    @property
    def _idle(self) -> str:
        return f"import time; time.sleep({self._lifetime})"

    def _job(
        self, name: str, spec: Json, labels: Json | None = None, annotations: Json | None = None
    ) -> Json:
        name = f"workcell-{name}-{secrets.token_hex(4)}"
        own = {pod.INSTANCE_LABEL: self._instance.id, pod.JOB_LABEL: name}
        labels = own | {pod.ROLE_LABEL: "sandbox"} | (labels or {})
        # A mesh's sidecar would be a way out, and would keep the pod from ending.
        labels |= {"sidecar.istio.io/inject": "false"}
        annotations = {"linkerd.io/inject": "disabled"} | (annotations or {})
        annotations[pod.DATA_DIR_ANNOTATION] = str(self._instance.data_dir)
        return {
            "metadata": {"name": name, "labels": labels},
            "spec": {
                "backoffLimit": 0,
                "activeDeadlineSeconds": self._lifetime,
                "ttlSecondsAfterFinished": FINISHED_JOB_SECONDS,
                "template": {
                    "metadata": {"labels": labels, "annotations": annotations},
                    "spec": spec,
                },
            },
        }

    def _confined(self, before: list[Json], containers: list[Json], account: Account) -> Json:
        spec = self._pod(before, containers, account)
        if self._settings.runtime:
            spec["runtimeClassName"] = self._settings.runtime
        if self._settings.kubernetes_network == "cut":
            command = ["python3", "-I", "-S", "-c", _CUT_NETWORK]
            cutter = self._container("cut-network", self._toolbox_image, command)
            cutter["securityContext"] |= {"runAsUser": 0, "runAsNonRoot": False}
            cutter["securityContext"]["capabilities"]["add"] = ["NET_ADMIN"]
            spec["initContainers"] = [cutter, *before]
        return spec

    def _pod(self, before: list[Json], containers: list[Json], account: Account) -> Json:
        settings = self._settings
        for each in (*before, *containers):
            each["securityContext"] |= {"runAsUser": account.uid, "runAsGroup": account.gid}
        return {
            "initContainers": before,
            "containers": containers,
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 1,
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "hostname": "sandbox",
            "dnsPolicy": "None",  # So a look-up fails at once, and names nothing of the cluster.
            "dnsConfig": {"nameservers": ["127.0.0.1"]},
            "securityContext": {
                "runAsNonRoot": True,
                "seccompProfile": {"type": "RuntimeDefault"},
                "sysctls": [{"name": "kernel.shm_rmid_forced", "value": "1"}],
            },
            "imagePullSecrets": [{"name": name} for name in settings.kubernetes_pull_secrets],
            "nodeSelector": {"kubernetes.io/os": "linux"}
            | (settings.kubernetes_node_selector or {}),
            "tolerations": settings.kubernetes_tolerations or [],
        }

    def _container(self, name: str, image: str, command: Sequence[str]) -> Json:
        return {
            "name": name,
            "image": image,
            "imagePullPolicy": self._settings.kubernetes_pull_policy,
            "command": [_literal(each) for each in command],
            "workingDir": "/",
            "resources": _helper_resources(1, HELPER_MEMORY_BYTES),
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "securityContext": {
                "allowPrivilegeEscalation": False,
                "readOnlyRootFilesystem": True,
                "capabilities": {"drop": ["ALL"]},
            },
        }

    def _filler(self) -> Json:
        filler = self._container(pod.TOOLBOX, self._toolbox_image, ["python3", "-I", "-c", _FILL])
        sources = {"name": _SOURCES, "mountPath": str(Path(_ARCHIVE).parent)}
        return filler | {"volumeMounts": [_toolbox() | {"readOnly": False}, sources]}

    def _toolbox_volumes(self) -> list[Json]:
        return [
            {"name": pod.TOOLBOX, "emptyDir": {}},
            {"name": _SOURCES, "configMap": {"name": self._sources_name}},
        ]

    def _resources(self, limits: pb.Limits) -> Json:
        memory_bytes = runtimes.host_limits(limits, self._is_gvisor).memory_bytes

        def amounts(share: float) -> Json:
            memory = str(math.ceil(memory_bytes * share))
            return {"cpu": _millicpus(limits.cpus * share), "memory": memory}

        return {"limits": amounts(1), "requests": amounts(self._settings.kubernetes_request_share)}


def _guest_mounts(folders: Sequence[str]) -> list[Json]:
    def part(path: str, source: str) -> Json:
        return {"name": _VOLUME, "mountPath": path, "subPath": source[len(paths.VOLUME) + 1 :]}

    mounts = [part(folder, paths.TREE + folder) for folder in folders]
    if not any(is_within(each, _VAR_TMP) or is_within(_VAR_TMP, each) for each in folders):
        mounts.append(part(_VAR_TMP, f"{paths.TREE}/tmp"))
    mounts += [part(path, paths.OVERRIDES + path) | {"readOnly": True} for path in seed.OVERRIDDEN]
    hosts = f"{layout.TOOLBOX}/hosts".removeprefix(f"{layout.TOOLBOX_MOUNT}/")
    return [
        _toolbox(),
        _toolbox() | {"mountPath": "/etc/hosts", "subPath": hosts},
        {"name": _SHARED_MEMORY, "mountPath": "/dev/shm"},
        *mounts,
    ]


def _toolbox() -> Json:
    return {"name": pod.TOOLBOX, "mountPath": layout.TOOLBOX_MOUNT, "readOnly": True}


def _helper_resources(cpus: float, memory_bytes: int) -> Json:
    limits = {"cpu": _millicpus(cpus), "memory": str(memory_bytes)}
    return {"limits": limits, "requests": HELPER_REQUESTS}


def _millicpus(cpus: float) -> str:
    return f"{max(1, round(cpus * 1000))}m"


def _env(variables: dict[str, str]) -> list[Json]:
    return [{"name": name, "value": _literal(value)} for name, value in variables.items()]


def _literal(text: str) -> str:
    """The node would expand `$(NAME)`."""
    return text.replace("$", "$$")
