from contextlib import nullcontext
from dataclasses import dataclass

import pytest

from agent_service.api.admission import Admission
from agent_service.journal.hub import LocalHub, inbox_topic
from agent_service.journal.state import replay
from agent_service.prompts import Prompts
from agent_service.runner.run import Services
from agent_service.runner.worker import work_on
from agent_service.settings import AgentSettings
from agent_service.store.inboxes import InboxMessage
from agent_service.tools.builtin.control import exit_plan, give_up
from agent_service.tools.catalog import DEFAULT_TOOLS, ToolCatalog
from agent_service.workspace.cache.setup_cache import SharedCache
from tests.unit.agent_service.runner.fakes import FakeJanitor, FakeModels, FakeSandboxes
from workcell._server.masking import Masker
from workcell.agent import v1 as pb


@dataclass
class Runner:
    """Takes the dispatcher's part: it admits one task, and has the worker run it."""

    services: Services
    task_id: str = ""

    def admitting(self, task_id, tenant):
        return nullcontext()

    async def admit(self, *replies, **fields):
        self.services.models.replies += replies
        request = pb.RunTaskRequest(goal="Do it.", **fields)
        self.task_id = await Admission(self.services).admit(self, "tenant", request)

    async def work(self):
        return await work_on(self.services, self.task_id)

    async def run(self, *replies, **fields):
        await self.admit(*replies, **fields)
        await self.work()
        return await self.result()

    async def post(self, key, body=b""):
        await self.services.store.inboxes.post(self.task_id, InboxMessage(key, body))
        self.services.hub.wake(inbox_topic(self.task_id))

    async def events(self):
        return [event async for event, _ in replay(self.services.store.events, self.task_id)]

    async def result(self):
        return (await self.events())[-1].finished.result


@pytest.fixture
def runner(store, tmp_path):
    settings = AgentSettings(data_dir=tmp_path)
    return Runner(
        Services(
            settings=settings,
            store=store,
            hub=LocalHub(),
            models=FakeModels(),
            prompts=Prompts(None),
            sandboxes=FakeSandboxes(store.leases),
            janitor=FakeJanitor(),
            setup_cache=SharedCache(settings, store.vault.digest),
            catalog=ToolCatalog([*DEFAULT_TOOLS, give_up, exit_plan], {}, []),
            memory=None,
            operator_rules=[],
            masker=Masker([]),
        )
    )


@pytest.fixture
def model(runner):
    return runner.services.models


@pytest.fixture
def sandboxes(runner):
    return runner.services.sandboxes.all
