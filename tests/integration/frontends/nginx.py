"""A real nginx on loopback, in front of servers that the test has started."""

import asyncio
from contextlib import asynccontextmanager

from tests.support.ports import free_port
from tests.support.services import eventually

CONFIGURATION = """
daemon off;
master_process off;
pid nginx.pid;
events {{}}
http {{
  access_log off;
  client_body_temp_path body;
  proxy_temp_path proxy;
  fastcgi_temp_path fastcgi;
  uwsgi_temp_path uwsgi;
  scgi_temp_path scgi;
  {servers}
}}
"""


@asynccontextmanager
async def nginx(folder, *rules):
    """Gives an address for each set of directives."""
    addresses = [f"127.0.0.1:{free_port()}" for _ in rules]
    servers = [
        f"server {{ listen {address} {'http2' * ('grpc_pass' in rule)}; location / {{ {rule} }} }}"
        for address, rule in zip(addresses, rules, strict=True)
    ]
    async with nginx_with(folder, "\n".join(servers)):
        yield addresses


@asynccontextmanager
async def nginx_with(folder, servers):
    """`servers` is the text of whole `server` blocks."""
    (folder / "nginx.conf").write_text(CONFIGURATION.format(servers=servers))
    process = await asyncio.create_subprocess_exec(
        "/usr/sbin/nginx", "-p", folder, "-c", "nginx.conf", "-e", "stderr"
    )
    try:
        await eventually((folder / "nginx.pid").exists)
        yield
    finally:
        process.terminate()
        await process.wait()
