"""A compose file's stack, under a name of its own, with a scripted model beside it."""

import json
import os
import re
import shlex
import shutil
import subprocess
import uuid
from contextlib import asynccontextmanager
from pathlib import Path

import docker

from tests.integration.frontends.support import examples, typed
from tests.support import command
from tests.support.ports import free_port
from tests.support.services import ROOT, clean_environment

BUILD_SECONDS = 1800
KEY = "a-model-key-for-the-scripted-model"
FIX = {
    "match": "Fix the failing tests",
    "turns": json.loads((ROOT / "examples/demo/script.json").read_text()),
}
# By the port that the manual names, the service and its own port.
PUBLISHED = {50051: "agent 50051", 50052: "sandbox-only 50052", 50061: "agent-2 50051"}


class Compose:
    def __init__(self, folder, script, file="docker-compose.yml", **overrides):
        self.engine = docker.from_env()
        self.name = f"workcell-test-{uuid.uuid4().hex[:8]}"
        self.folder = folder
        self._instances = set()
        override = folder / "override.json"
        override.write_text(json.dumps({"services": {"model": self._model(script)} | overrides}))
        (folder / ".env").touch()
        plugin = subprocess.run(["docker", "compose", "version"], capture_output=True)
        self.program = [shutil.which("docker-compose")] if plugin.returncode else plugin.args[:2]
        self.program += ["-p", self.name, "--env-file", folder / ".env"]
        self.program += ["-f", ROOT / file, "-f", override]
        has_bridge = self.engine.networks.list(names=["bridge"])
        local_authorities = sorted(Path("/usr/local/share/ca-certificates").glob("*.crt"))
        socket = os.environ.get("DOCKER_HOST", "").removeprefix("unix://")
        self.environment = clean_environment(
            OPENROUTER_API_KEY=KEY,
            WORKCELL_MODEL_BASE_URL="http://model:8000/api/v1",
            WORKCELL_DATA_DIR=folder / "data",
            WORKCELL_PORT=0,
            WORKCELL_PORT_2=0,
            WORKCELL_HTTP_PORT=0,
            WORKCELL_HTTP_PORT_2=0,
            WORKCELL_SANDBOX_PORT=0,
            WORKCELL_PREVIEW_PORT=free_port(),
            WORKCELL_PREVIEW_PORT_2=free_port(),
            WORKCELL_SANDBOX_PREVIEW_PORT=free_port(),
            WORKCELL_DOCKER_SOCKET=socket,
            WORKCELL_BUILD_NETWORK="default" if has_bridge else "host",
            WORKCELL_BUILD_CA="\n".join(path.read_text() for path in local_authorities),
        )
        for name in ("WORKCELL_SANDBOX_IMAGE", "WORKCELL_TOOLBOX_IMAGE"):
            del self.environment[name]

    def _model(self, script):
        start = "printenv SCRIPT >/tmp/s; exec workcell scripted-model /tmp/s --listen 0.0.0.0:8000"
        return {
            "image": f"{self.name}-agent",
            "pull_policy": "never",
            "entrypoint": ["sh", "-c", start],
            "environment": {"SCRIPT": json.dumps(script)},
        }

    async def __call__(self, *arguments):
        ended = await command.run(
            *self.program, *arguments, env=self.environment, seconds=BUILD_SECONDS
        )
        assert ended.code == 0, ended.out[-3000:] + ended.err[-3000:]
        return ended.out.strip()

    async def follow(self, page, number, cwd=None):
        """Runs one of a page's examples, on this stack and its ports."""
        script = examples(f"operate/{page}.md", "sh")[number].replace("…", KEY)
        for port, own in PUBLISHED.items():
            script = script.replace(f"127.0.0.1:{port}", f"$(docker compose port {own})")
        script = script.replace(" -f docker-compose.cluster.yml", "")
        script = script.replace("docker compose", shlex.join(map(str, self.program)))
        ended = await command.run(
            *typed(script), env=self.environment, seconds=BUILD_SECONDS, cwd=cwd or self.folder
        )
        assert ended.code == 0, ended.out[-3000:] + ended.err[-3000:]
        return ended.out

    def containers(self):
        found = self.engine.containers.list(
            filters={"label": f"com.docker.compose.project={self.name}"}
        )
        return {each.labels["com.docker.compose.service"]: each for each in found}

    def note_instances(self):
        """A task's sandbox outlives the stack, and only its sidecar's volume tells whose it is."""
        for name, container in self.containers().items():
            if name.startswith("sandbox"):
                files = container.exec_run("ls /data", user="workcell").output.decode()
                [instance] = re.findall(r"sandbox-(\w+)\.lock", files)
                self._instances.add(instance)

    def sandboxes(self):
        labels = ({"label": f"workcell.instance={each}"} for each in self._instances)
        return [box for ours in labels for box in self.engine.containers.list(True, filters=ours)]

    @asynccontextmanager
    async def up(self, *services):
        try:
            await self("build", *services)
            await self("up", "--wait", *services)
            self.note_instances()
            yield self
        finally:
            await self("--profile", "*", "down", "--volumes", "--timeout", "20")
            for container in self.sandboxes():
                container.remove(force=True, v=True)
            for instance in self._instances:
                ours = {"label": f"workcell.instance={instance}"}
                for volume in self.engine.volumes.list(filters=ours):
                    volume.remove(force=True)
            for image in self.engine.images.list(f"{self.name}-*"):
                for tag in (tag for tag in image.tags if tag.startswith(self.name)):
                    self.engine.images.remove(tag, noprune=True)
