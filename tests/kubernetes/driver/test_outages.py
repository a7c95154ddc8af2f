"""An API server that fails the service costs no sandbox its files or its processes."""

import asyncio
import json
import ssl
from contextlib import contextmanager, suppress
from functools import partial
from urllib.parse import urlsplit

import grpc
import pytest

from tests.kubernetes.driver.support import is_empty, new_namespace, service_in
from tests.support.sandboxes import create, refused
from tests.support.services import eventually

pytestmark = pytest.mark.slow

METHODS = (b"GET /", b"POST /", b"PATCH /", b"DELETE /")


class ApiProxy:
    """Passes plain HTTP on to the real API server, as the kubeconfig's user."""

    def __init__(self, cluster):
        config = json.loads(cluster.kubectl("config", "view", "--minify", "-o", "json"))
        server, user = config["clusters"][0]["cluster"], config["users"][0]["user"]
        self._url = urlsplit(server["server"])
        self._tls = ssl.create_default_context(cafile=server["certificate-authority"])
        self._tls.load_cert_chain(user["client-certificate"], user["client-key"])
        self._requests = {}  # Each connection's last.
        self._status, self._path = None, b""
        self.refused = []

    @contextmanager
    def answering(self, status, path=b"/"):
        """Answers so to the requests that have `path` in them, and cuts those under way."""
        self._status, self._path, self.refused = status, path, []
        for client, line in self._requests.items():
            if path in line:
                client.close()
        try:
            yield
        finally:
            self._status = None

    async def serve(self, reader, client):
        url = self._url
        replies, server = await asyncio.open_connection(url.hostname, url.port, ssl=self._tls)

        async def copy(source, target):
            with suppress(OSError):
                while data := await source.read(1 << 16):
                    line = data.partition(b"\r\n")[0]
                    if is_request := line.startswith(METHODS):
                        self._requests[client] = line
                    if is_request and self._status and self._path in line:
                        self.refused.append(line)
                        client.write(b"HTTP/1.1 %d No\r\nConnection: close\r\n\r\n" % self._status)
                        break
                    target.write(data)
            client.close()
            server.close()

        await asyncio.gather(copy(reader, server), copy(replies, client))
        self._requests.pop(client, None)


@pytest.fixture(scope="module")
async def behind_proxy(tmp_path_factory):
    kubeconfig = tmp_path_factory.mktemp("proxy") / "kubeconfig"
    with new_namespace() as cluster:
        proxy = ApiProxy(cluster)
        async with await asyncio.start_server(proxy.serve, "127.0.0.1") as listener:
            url = f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
            config = {
                "current-context": "proxy",
                "clusters": [{"name": "proxy", "cluster": {"server": url}}],
                "users": [{"name": "proxy", "user": {"token": "unused"}}],
                "contexts": [{"name": "proxy", "context": {"cluster": "proxy", "user": "proxy"}}],
            }
            kubeconfig.write_text(json.dumps(config))
            variables = {"KUBECONFIG": kubeconfig, "WORKCELL_POOL_SIZE": 0}
            data_dir = tmp_path_factory.mktemp("outages")
            async with service_in(cluster, data_dir, **variables) as (_, stub):
                yield cluster, proxy, stub


@pytest.mark.parametrize(
    ("status", "path"),
    [(503, b"/"), (401, b"/"), (403, b"/exec?"), (500, b"/exec?")],
    ids=["server away", "token expired", "roles not yet read", "node out of reach"],
)
async def test_a_sandbox_runs_on(behind_proxy, status, path):
    _, proxy, stub = behind_proxy
    async with await create(stub) as box:
        await box.run("echo $$ >pid; exec sleep 300", exec_id="server", background=True)
        await box.output("until test -s pid; do sleep 0.1; done")
        with proxy.answering(status, path), refused("UNAVAILABLE", "ENGINE_UNAVAILABLE"):
            async with asyncio.timeout(45):
                await box.run("true")

        async def is_back():
            with suppress(grpc.aio.AioRpcError):
                return await box.output("cat /proc/$(cat pid)/comm") == "sleep\n"

        await eventually(is_back)


async def test_a_removal_that_is_refused_is_tried_again(behind_proxy):
    cluster, proxy, stub = behind_proxy
    box = await create(stub)
    with proxy.answering(403, b"DELETE"):
        deletion = asyncio.ensure_future(box.delete())
        await eventually(lambda: proxy.refused)
    await deletion
    await eventually(partial(is_empty, cluster))
