"""How a guest is reached: by attaching to its container, or through a relay where that won't do.

Podman closes a container's input when its client hangs up, so there only the first connection can
be an attachment. Under gVisor none can, since a command may open the guest's standard streams.
"""

import asyncio
from contextlib import suppress

from docker.errors import APIError

from sandbox_service.drivers.docker.attach import attach, start_exec, watch_stderr
from sandbox_service.drivers.docker.deriving import UID_LABEL
from sandbox_service.drivers.docker.engine import Engine
from sandbox_service.transport import relay
from sandbox_service.transport.channel import Receiver

# Empty if the guest admits no relay. It is always set, as a saved image has its builder's.
KEY_LABEL = "workcell.relay-key"
# The relay of a root sandbox has it, and the guest gives it up: see `drop_relay_capability`.
_RELAY_CAPABILITY = "LEASE"
# In any other sandbox, the relay runs as the first of these that the commands don't.
_RELAY_USERS = ("65533", "65532")
# A guest that fails as it starts has said why by then.
_LAST_WORDS_SECONDS = 5


class Connections:
    def __init__(self, engine: Engine, *, is_gvisor: bool) -> None:
        self._engine = engine
        self._is_gvisor = is_gvisor
        self._needs_relay = is_gvisor or engine.is_podman
        self.root_capabilities = [_RELAY_CAPABILITY] * self._needs_relay

    def new_key(self) -> str | None:
        return relay.new_key() if self._needs_relay else None

    async def start(self, container: str, receiver: Receiver) -> None:
        api = self._engine.api
        # First: the engine drops unread output.
        transport = await (watch_stderr if self._is_gvisor else attach)(api, container, receiver)
        try:
            await self._engine.call(api.start, container)
            if self._is_gvisor:
                asyncio.get_running_loop().call_later(_LAST_WORDS_SECONDS, transport.abort)
                await self.connect(container, receiver)
        except BaseException:
            transport.abort()
            raise

    async def connect(self, container: str, receiver: Receiver) -> None:
        """The container says how, since it may date from another release or other settings."""
        engine, api = self._engine, self._engine.api
        with suppress(APIError):  # It has stopped.
            labels = (await engine.call(api.inspect_container, container))["Config"]["Labels"]
            if key := labels.get(KEY_LABEL):
                user = _relay_user(labels[UID_LABEL])
                options = {"stdin": True, "user": f"{user}:{user}"}
                made = await engine.call(api.exec_create, container, relay.RELAY_COMMAND, **options)
                await start_exec(api, container, made["Id"], receiver, relay.greeting(key))
            else:
                await attach(api, container, receiver)
            return
        receiver.connection_lost(None)


def _relay_user(sandbox_uid: str) -> str:
    if sandbox_uid == "0":
        return sandbox_uid
    return next(user for user in _RELAY_USERS if user != sandbox_uid)
