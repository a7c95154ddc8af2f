"""The RPC that gives out previews."""

import math
import time

from sandbox_service.api.sandboxes import MAX_PORT
from sandbox_service.guest import layout
from sandbox_service.lifecycle import specs
from sandbox_service.lifecycle.registry import SandboxRegistry
from sandbox_service.previews.names import Preview
from sandbox_service.previews.server import PreviewServer
from sandbox_service.settings import SandboxSettings
from workcell._server.auth import Caller
from workcell.errors import InvalidArgumentError
from workcell.sandbox import v1 as pb

DEFAULT_TTL_SECONDS = 3600


class PreviewApi:
    def __init__(
        self, registry: SandboxRegistry, server: PreviewServer, settings: SandboxSettings
    ) -> None:
        self._registry = registry
        self._server = server
        self._settings = settings

    async def create_preview(
        self, request: pb.CreatePreviewRequest, caller: Caller
    ) -> pb.CreatePreviewResponse:
        if not 0 < request.port <= MAX_PORT:
            raise InvalidArgumentError("BAD_PORT", f"Give the server's port, 1 to {MAX_PORT}.")
        if request.port in (layout.PROXY_PORT, layout.KERNEL_SERVER_PORT, layout.RELAY_PORT):
            raise InvalidArgumentError("BAD_PORT", "That port is Workcell's own. Use another.")
        asked = specs.seconds(request.ttl)
        ttl = specs.bounded(
            "ttl", asked, DEFAULT_TTL_SECONDS, self._settings, "max_preview_seconds"
        )
        sandbox = await self._registry.get(request.sandbox_id, caller)
        await sandbox.ask({"op": "touch"}, dict)
        preview = Preview(sandbox.id, request.port, math.ceil(time.time() + ttl))
        response = pb.CreatePreviewResponse(url=self._server.new_url(preview))
        response.expire_time.seconds = preview.expire_time
        return response
