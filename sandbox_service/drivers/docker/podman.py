"""Reaches a guest again on Podman, which closes a container's input when its client hangs up."""

from contextlib import suppress

from docker.errors import APIError

from sandbox_service.drivers.docker.attach import start_exec
from sandbox_service.drivers.docker.deriving import UID_LABEL
from sandbox_service.drivers.docker.engine import Engine
from sandbox_service.transport import relay
from sandbox_service.transport.channel import Receiver

KEY_LABEL = "workcell.relay-key"
# The relay of a root sandbox has it, and the guest gives it up: see `drop_relay_capability`.
RELAY_CAPABILITY = "LEASE"
# In any other sandbox, the relay runs as the first of these that the commands don't.
_RELAY_USERS = ("65533", "65532")


async def reconnect(engine: Engine, container: str, receiver: Receiver) -> None:
    api = engine.api
    with suppress(APIError):  # It has stopped.
        labels = (await engine.call(api.inspect_container, container))["Config"]["Labels"]
        # A guest of an earlier release has no key, and exits now that its input has ended.
        if key := labels.get(KEY_LABEL):
            user = _relay_user(labels[UID_LABEL])
            made = await engine.call(
                api.exec_create, container, relay.RELAY_COMMAND, stdin=True, user=f"{user}:{user}"
            )
            await start_exec(api, made["Id"], receiver, relay.greeting(key))
            return
    receiver.connection_lost(None)


def _relay_user(sandbox_uid: str) -> str:
    if sandbox_uid == "0":
        return sandbox_uid
    return next(user for user in _RELAY_USERS if user != sandbox_uid)
