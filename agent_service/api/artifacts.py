"""The calls for artifacts."""

from collections.abc import AsyncGenerator, AsyncIterator

from agent_service.api.base import Api
from agent_service.request_rules import require
from workcell._server.auth import Caller
from workcell.agent import v1 as pb


class ArtifactsApi(Api):
    async def upload_artifact(
        self, requests: AsyncIterator[pb.UploadArtifactRequest], caller: Caller
    ) -> pb.UploadArtifactResponse:
        limit = self.services.settings.max_upload_bytes

        async def pieces() -> AsyncGenerator[bytes, None]:
            size = 0
            async for request in requests:
                size += len(request.data)
                require(
                    size <= limit,
                    f"The upload passes {limit:,} bytes (WORKCELL_MAX_UPLOAD_BYTES).",
                    "TOO_LARGE",
                )
                yield request.data

        # Only a later request can say whether it holds a secret.
        artifact_id = await self.store.artifacts.put(caller.tenant, pieces(), sealed=True)
        return pb.UploadArtifactResponse(artifact_id=artifact_id)

    async def read_artifact(
        self, request: pb.ReadArtifactRequest, caller: Caller
    ) -> AsyncGenerator[pb.ReadArtifactResponse, None]:
        async for data in self.store.artifacts.read(caller.tenant, request.artifact_id):
            yield pb.ReadArtifactResponse(data=data)

    async def delete_artifact(
        self, request: pb.DeleteArtifactRequest, caller: Caller
    ) -> pb.DeleteArtifactResponse:
        await self.store.artifacts.delete(caller.tenant, request.artifact_id)
        return pb.DeleteArtifactResponse()
