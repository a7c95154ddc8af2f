import contextlib

import pytest

from agent_service.model.stack import open_models
from agent_service.settings.model import ModelSettings
from tests.integration.model.support import MemoryStore
from workcell.testing import ScriptedModel


@pytest.fixture
async def server():
    async with ScriptedModel() as server:
        yield server


@pytest.fixture
async def connect(server):
    """Opens the whole stack on `server`, with short waits unless the settings say otherwise."""
    async with contextlib.AsyncExitStack() as stack:

        async def connect(store=None, **settings):
            settings = {"model_base_url": server.base_url, "model_retry_seconds": 0.001} | settings
            opening = open_models(ModelSettings(**settings), store or MemoryStore())
            return await stack.enter_async_context(opening)

        yield connect


@pytest.fixture
async def models(connect):
    return await connect()
