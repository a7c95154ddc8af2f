import socket
import ssl
import subprocess
from urllib.parse import urlsplit

import pytest

from sandbox_service.drivers.docker.images import default_image_name
from sandbox_service.settings import DEFAULT_BASE_IMAGE
from tests.support.stack import running_stack


@pytest.fixture(scope="module")
def mirror_settings():
    """This machine may reach the registries through a mirror, with an authority of its own."""
    registry = subprocess.check_output(["npm", "config", "get", "registry"], text=True)
    addresses = socket.gethostbyname_ex(urlsplit(registry.strip()).hostname)[2]
    return {
        "WORKCELL_EGRESS_PRIVATE_ADDRESSES": ",".join(addresses),
        "WORKCELL_SANDBOX_CA": ssl.get_default_verify_paths().cafile or "",
    }


@pytest.fixture(scope="module")
async def online(tmp_path_factory, mirror_settings):
    settings = mirror_settings | {"WORKCELL_SANDBOX_IMAGE": default_image_name(DEFAULT_BASE_IMAGE)}
    async with running_stack(tmp_path_factory.mktemp("online"), settings) as stack:
        yield stack
