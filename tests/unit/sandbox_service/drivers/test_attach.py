"""Attaching to a container, with a socket in place of the engine."""

import asyncio
import itertools
import socket
from types import SimpleNamespace

import pytest

from sandbox_service.drivers.docker.attach import attach
from sandbox_service.transport.channel import Channel


async def test_a_cancellation_at_any_moment_is_kept():
    """A pool that missed one would go on filling, and its service would never stop."""
    with socket.create_server(("127.0.0.1", 0)) as engine:
        api = SimpleNamespace(
            base_url=f"http://127.0.0.1:{engine.getsockname()[1]}", api_version="1.41"
        )
        for loop_turns in itertools.count():
            attaching = asyncio.create_task(attach(api, "box", Channel(is_new=True)))
            for _ in range(loop_turns):
                await asyncio.sleep(0)
            if not attaching.cancel():
                attaching.result().close()
                break
            with pytest.raises(asyncio.CancelledError):
                await attaching
