"""Builds the default sandbox image ahead of its first use."""

import os
import subprocess
import sys

import docker

from sandbox_service.drivers.docker.images import ensure_default_image
from sandbox_service.settings import SandboxSettings
from workcell.errors import WorkcellError

CURRENT_HOST = ["docker", "context", "inspect", "--format", "{{.Endpoints.docker.Host}}"]

if not os.environ.get("DOCKER_HOST"):
    os.environ["DOCKER_HOST"] = subprocess.check_output(CURRENT_HOST, text=True).strip()
try:
    print(ensure_default_image(docker.from_env(), SandboxSettings.load()))
except WorkcellError as error:
    sys.exit(f"error: {error}")
