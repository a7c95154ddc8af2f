"""The cluster's API server, as plain JSON. The library finds it and keeps the credentials fresh."""

import asyncio
import json
import os
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from http import HTTPStatus
from typing import Any

import aiohttp
from kubernetes_asyncio import config
from kubernetes_asyncio.client import ApiClient, Configuration
from kubernetes_asyncio.config.config_exception import ConfigException

from sandbox_service.drivers.base import engine_down
from workcell._server.logs import log
from workcell.errors import ConfigurationError, FailedPreconditionError

CALL_SECONDS = 30
# A watch that has died in silence is noticed after this long.
WATCH_SECONDS = 120
HEARTBEAT_SECONDS = 30
_GROUPS = {"jobs": "/apis/batch/v1"}
_AUTH = ["BearerToken"]
_EXEC_PROTOCOL = "v4.channel.k8s.io"

Json = dict[str, Any]


class RefusedError(FailedPreconditionError):
    """The API server has understood a request, and won't do it."""

    def __init__(self, status: int, cause: str) -> None:
        super().__init__("CLUSTER_REFUSED", f"Kubernetes refused: {cause.rstrip('.')}.")
        self.http_status = status


class ApiServer:
    """A resource is a path in the namespace, such as `jobs/NAME`, unless it starts with a slash.

    Every call raises UnavailableError while the server is away.
    """

    def __init__(self, namespace: str) -> None:
        self._namespace = namespace
        self._configuration: Any = Configuration()
        self._configuration.connection_pool_maxsize = 0  # Each sandbox holds a connection.
        self._configuration.trust_env = False  # HTTPS_PROXY is for the egress gate.

    async def open(self) -> None:
        await self._load_credentials()
        self._client: Any = ApiClient(self._configuration)

    async def close(self) -> None:
        await self._client.close()

    async def get(self, resource: str, **query: str) -> Json:
        return await self._call("GET", resource, None, query)

    async def create(self, resource: str, manifest: Json) -> None:
        """That it exists already is no error."""
        with _ignoring(HTTPStatus.CONFLICT):
            await self._call("POST", resource, manifest, {})

    async def patch(self, resource: str, changes: Json) -> None:
        await self._call("PATCH", resource, changes, {})

    async def delete(self, resource: str, **options: object) -> None:
        """That it has gone already is no error."""
        with _ignoring(HTTPStatus.NOT_FOUND):
            await self._call("DELETE", resource, options, {})

    async def watch(self, resource: str, **query: str) -> AsyncIterator[Json]:
        """Ends after WATCH_SECONDS, or when the server has lost its place."""
        query |= {"watch": "true", "timeoutSeconds": str(WATCH_SECONDS)}
        with _outages():
            seconds = WATCH_SECONDS + CALL_SECONDS
            async with await self._send("GET", resource, None, query, seconds) as response:
                async for line in response.content:
                    if (event := json.loads(line))["type"] == "ERROR":
                        return
                    yield event

    async def exec(
        self, pod: str, container: str, argv: Sequence[str], *, has_input: bool
    ) -> aiohttp.ClientWebSocketResponse | None:
        """None if the container isn't running, or the API server can't reach its node.

        The library's own call would drop TLS's name.
        """
        query = [("container", container), ("stdout", "true"), ("stderr", "true")]
        query += [("stdin", str(has_input).lower()), *(("command", each) for each in argv)]
        headers: dict[str, str] = {}
        await self._client.update_params_for_auth(headers, [], _AUTH)
        rest = self._client.rest_client
        with _outages():
            try:
                async with asyncio.timeout(CALL_SECONDS):
                    socket: aiohttp.ClientWebSocketResponse = await rest.pool_manager.ws_connect(
                        self._configuration.host + self._path(f"pods/{pod}/exec"),
                        params=query,
                        headers=headers,
                        protocols=[_EXEC_PROTOCOL],
                        heartbeat=HEARTBEAT_SECONDS,
                        server_hostname=rest.server_hostname,
                        proxy=rest.proxy,
                    )
            except aiohttp.WSServerHandshakeError as error:
                if error.status == HTTPStatus.FORBIDDEN:
                    cause = "the service may not get and create pods/exec"
                    raise RefusedError(error.status, cause) from None
                # The last is also how a node says that it has no such container.
                if error.status in (400, 404, 500):
                    return None
                raise
        return socket

    async def _call(
        self, method: str, resource: str, body: Json | None, query: Mapping[str, str]
    ) -> Json:
        with _outages():
            async with await self._send(method, resource, body, query, CALL_SECONDS) as response:
                found: Json = await response.json()
        return found

    async def _send(
        self, method: str, resource: str, body: Json | None, query: Mapping[str, str], seconds: int
    ) -> aiohttp.ClientResponse:
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        response: aiohttp.ClientResponse = await self._client.call_api(
            self._path(resource),
            method,
            query_params=list(query.items()),
            header_params={"Accept": "application/json", "Content-Type": kind},
            body=body,
            auth_settings=_AUTH,
            _preload_content=False,
            _request_timeout=seconds,
        )
        if response.ok:
            return response
        cause = await response.text()
        with suppress(ValueError, KeyError):
            cause = json.loads(cause)["message"]
        if response.status == HTTPStatus.UNAUTHORIZED:  # A kubeconfig's plugin gives short tokens.
            with suppress(ConfigurationError):
                await self._load_credentials()
        elif response.status < 500 and response.status != HTTPStatus.TOO_MANY_REQUESTS:
            raise RefusedError(response.status, cause)
        raise ConnectionError(f"{response.status} {cause}")

    def _path(self, resource: str) -> str:
        if resource.startswith("/"):
            return resource
        group = _GROUPS.get(resource.partition("/")[0], "/api/v1")
        return f"{group}/namespaces/{self._namespace}/{resource}"

    async def _load_credentials(self) -> None:
        def load() -> None:
            path, target = os.environ.get("KUBECONFIG"), self._configuration
            if "KUBERNETES_SERVICE_HOST" in os.environ and not path:
                config.load_incluster_config(target)
            else:  # It reads files, though it is a coroutine.
                asyncio.run(config.load_kube_config(path, None, target, persist_config=False))

        try:
            await asyncio.to_thread(load)
        except (ConfigException, OSError) as error:
            raise ConfigurationError(
                f"Can't find the Kubernetes cluster: {str(error).rstrip('.')}. Set KUBECONFIG, or "
                "run the service in a pod that has its service account's token."
            ) from None


@contextmanager
def refusals_as_outages() -> Iterator[None]:
    """For work on a sandbox that exists, which must be tried again.

    An API server that has just started refuses everybody until it has read the roles.
    """
    try:
        yield
    except RefusedError as error:
        log.warning("cluster_refused", cause=error.message)
        raise engine_down() from None


@contextmanager
def _outages() -> Iterator[None]:
    try:
        yield
    except (aiohttp.ClientError, OSError, json.JSONDecodeError) as error:
        log.warning("cluster_not_answering", cause=str(error) or type(error).__name__)
        raise engine_down() from None


@contextmanager
def _ignoring(status: HTTPStatus) -> Iterator[None]:
    try:
        yield
    except RefusedError as error:
        if error.http_status != status:
            raise
