"""This machine may reach the registries through a mirror, with an authority of its own."""

import socket
import ssl
import subprocess
from urllib.parse import urlsplit


def mirror_variables():
    """For a sandbox service whose sandboxes download real packages."""
    registry = subprocess.check_output(["npm", "config", "get", "registry"], text=True)
    addresses = socket.gethostbyname_ex(urlsplit(registry.strip()).hostname)[2]
    return {
        "WORKCELL_EGRESS_PRIVATE_ADDRESSES": ",".join(addresses),
        "WORKCELL_SANDBOX_CA": ssl.get_default_verify_paths().cafile or "",
    }
