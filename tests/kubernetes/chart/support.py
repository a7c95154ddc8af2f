"""A release of the chart, as its operator sees it. These tests run on the node's network."""

import asyncio
import base64
import json
import uuid
from contextlib import asynccontextmanager, suppress

from tests.support.services import DEBIAN_IMAGE, ROOT, TOKEN
from tests.support.stack import MODEL_KEY

CHART = ROOT / "deploy/helm/workcell"
NODE_ADDRESS = "10.200.0.1"
WAIT_SECONDS = 420
_SMALL = {"requests": {"cpu": "10m", "memory": "64Mi"}}
FOR_THIS_CLUSTER = {
    "image": {"name": "workcell-test/workcell", "pullPolicy": "Never"},
    "sandboxes": {"image": DEBIAN_IMAGE, "pullPolicy": "Never"},
    "agent": {"resources": _SMALL},
    "sandboxService": {
        "resources": _SMALL,
        "settings": {"WORKCELL_POOL_SIZE": 0, "WORKCELL_KUBERNETES_REQUEST_SHARE": 0.01},
    },
}


async def run(*argv, given=None):
    process = await asyncio.create_subprocess_exec(
        *map(str, argv), **dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.PIPE)
    )
    out, err = await process.communicate(json.dumps(given).encode() if given else b"")
    assert process.returncode == 0, err.decode()
    return out.decode()


async def until(condition):
    """Polls gently, since each look starts a kubectl."""
    async with asyncio.timeout(WAIT_SECONDS):
        while not (result := await condition()):  # noqa: ASYNC110
            await asyncio.sleep(2)
    return result


def manifest(version, kind, name, **fields):
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name}, **fields}


class Release:
    """Named `workcell`, in a namespace of its own."""

    def __init__(self, namespace, folder):
        self.namespace = namespace
        self.sandbox_namespace = f"{namespace}-sandboxes"
        self.host = f"workcell.{namespace}.svc"
        self._folder, self._values = folder, [folder / "values.json"]
        self._values[0].write_text(json.dumps(FOR_THIS_CLUSTER))

    async def kubectl(self, *arguments, given=None):
        return await run("kubectl", "--namespace", self.namespace, *arguments, given=given)

    async def get(self, *arguments):
        return json.loads(await self.kubectl("get", *arguments, "--output=json"))

    async def create(self, *manifests):
        listed = {"apiVersion": "v1", "kind": "List", "items": manifests}
        await self.kubectl("create", "--filename=-", given=listed)

    async def helm(self, *arguments):
        return await run("helm", "--namespace", self.namespace, *arguments)

    async def upgrade(self, values):
        """The values add to those that it has."""
        self._values.append(path := self._folder / f"values-{len(self._values)}.json")
        path.write_text(json.dumps(values))
        files = (f"--values={path}" for path in self._values)
        await self.helm("upgrade", "--install", "workcell", CHART, *files)

    async def pods(self, component):
        return (await self.get("pods", f"-l=app.kubernetes.io/component={component}"))["items"]

    async def wait_for(self, component, count):
        async def are_ready():
            pods = await self.pods(component)
            return len(pods) == count and all(map(_is_ready, pods))

        await until(are_ready)

    async def exec_in(self, sandbox_id, *argv):
        """Behind the services' backs."""
        there = ("--namespace", self.sandbox_namespace)
        [pod] = (await self.get("pods", *there, f"-l=workcell.dev/sandbox={sandbox_id}"))["items"]
        await self.kubectl("exec", *there, pod["metadata"]["name"], "-c", "guest", "--", *argv)


def _is_ready(pod):
    met = {each["type"] for each in pod["status"].get("conditions", ()) if each["status"] == "True"}
    return "Ready" in met and "deletionTimestamp" not in pod["metadata"]


def secret(name, values):
    encoded = {key: base64.b64encode(value).decode() for key, value in values.items()}
    return manifest("v1", "Secret", name, data=encoded)


def _volume(namespace, number, folder):
    """The cluster has nothing that would provide one."""
    folder.mkdir()
    on_linux = {"key": "kubernetes.io/os", "operator": "In", "values": ["linux"]}
    spec = {
        "capacity": {"storage": "50Gi"},
        "accessModes": ["ReadWriteOnce"],
        "local": {"path": str(folder)},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [on_linux]}]}},
        "claimRef": {"namespace": namespace, "name": f"data-workcell-sandbox-{number}"},
    }
    return manifest("v1", "PersistentVolume", f"{namespace}-{number}", spec=spec)


@asynccontextmanager
async def new_release(folder, database_url=""):
    """It has its Secret and its volumes, and the first `upgrade` installs it."""
    release = Release(f"chart-{uuid.uuid4().hex[:6]}", folder)
    namespace = manifest("v1", "Namespace", release.namespace)
    namespace["metadata"]["labels"] = {"pod-security.kubernetes.io/enforce": "restricted"}
    volumes = [_volume(release.namespace, n, folder / f"volume-{n}") for n in range(2)]
    settings = {
        "WORKCELL_TOKEN": TOKEN,
        "WORKCELL_SANDBOX_TOKEN": "sandbox-token-for-tests",
        "WORKCELL_SECRET_KEY": "secret-key-for-tests",
        "WORKCELL_DATABASE_URL": database_url,
        "OPENROUTER_API_KEY": MODEL_KEY,
    }
    encoded = {name: value.encode() for name, value in settings.items()}
    await release.create(namespace, *volumes, secret("workcell", encoded))
    try:
        yield release
    finally:
        print(await release.kubectl("get", "pods,hpa,events"))
        logs = ("logs", "-l=app.kubernetes.io/name=workcell", "--prefix", "--tail=40")
        with suppress(AssertionError):  # if a pod has not started
            print(await release.kubectl(*logs))
        await release.helm("uninstall", "workcell", "--ignore-not-found")
        listed = {"apiVersion": "v1", "kind": "List", "items": [namespace, *volumes]}
        await release.kubectl("delete", "--filename=-", given=listed)
