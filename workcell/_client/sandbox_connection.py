"""The connection that a sandbox client shares with its sandboxes and their processes."""

from workcell._client.connection import RECONNECT_SECONDS, Connection
from workcell._common.channels import DEFAULT_SANDBOX_ADDRESS
from workcell.sandbox.v1.sandbox_pb2_grpc import SandboxServiceStub
from workcell.settings import Settings


class SandboxConnection(Connection):
    service = "workcell.sandbox.v1.SandboxService"

    def __init__(
        self,
        address: str = DEFAULT_SANDBOX_ADDRESS,
        *,
        token: str | None = None,
        tenant: str = "",
        plaintext: bool = False,
        reconnect_seconds: float = RECONNECT_SECONDS,
    ) -> None:
        settings = Settings.load()
        token = token or settings.sandbox_service_token()
        super().__init__(address, token, settings, plaintext, reconnect_seconds, tenant)
        self.stub = SandboxServiceStub(self.channel)
