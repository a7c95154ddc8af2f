"""Making, finding, limiting and adopting sandboxes."""

import asyncio
from contextlib import contextmanager

import pytest

from sandbox_service.drivers.base import engine_down
from sandbox_service.lifecycle import quotas
from tests.support.services import eventually
from workcell._server.auth import Caller
from workcell.errors import WorkcellError
from workcell.sandbox import v1 as pb

ANN, BOB = Caller("ann"), Caller("bob")
SPEC = pb.SandboxSpec()


@contextmanager
def refused(reason):
    with pytest.raises(WorkcellError) as raised:
        yield
    assert raised.value.reason == reason


async def test_a_request_id_makes_one_sandbox_for_each_tenant(running, driver):
    async with running() as registry:
        first, second, other = await asyncio.gather(
            *(registry.create(SPEC, "id", caller) for caller in (ANN, ANN, BOB))
        )
        assert first is second and other is not first and driver.starts == 2
        with refused("REQUEST_ID_IN_USE"):
            await registry.create(pb.SandboxSpec(env={"A": "b"}), "id", ANN)


async def test_only_its_tenant_finds_a_sandbox_and_nobody_a_throwaway(running):
    async with running() as registry:
        lease = await registry.create(SPEC, "", ANN)
        throwaway = await registry.create_throwaway(SPEC, ANN)
        assert (await registry.owned_by(ANN.tenant), await registry.owned_by(BOB.tenant)) == (
            [lease],
            [],
        )
        for hidden, caller in [(lease, BOB), (throwaway, ANN)]:
            with refused("SANDBOX_NOT_FOUND"):
                await registry.find(hidden.sandbox.id, caller)


async def test_a_slot_is_free_again_after_a_failed_start_or_a_removal(running, driver):
    async with running(max_sandboxes=1, sandbox_wait_seconds=0.05) as registry:
        driver.start_error = engine_down()
        with refused("ENGINE_UNAVAILABLE"):
            await registry.create(SPEC, "id", ANN)
        driver.start_error = None
        lease = await registry.create(SPEC, "id", ANN)
        with refused("TOO_MANY_SANDBOXES"):
            await registry.create(SPEC, "", BOB)
        await lease.sandbox.end()
        assert [(await registry.create(SPEC, "", BOB)).sandbox.id] == list(driver.guests)


async def test_a_restart_adopts_claimed_sandboxes_and_removes_forged_ones(running, driver):
    async with running() as registry:
        kept, forged = [(await registry.create(SPEC, name, ANN)).sandbox.id for name in "ab"]
        await registry.create_throwaway(SPEC, ANN)
    assert driver.guests.keys() == {kept, forged}
    driver.guests[forged].description["record"] = driver.guests[kept].description["record"]
    async with running() as registry:
        assert (await registry.create(SPEC, "a", ANN)).sandbox.id == kept
        await eventually(lambda: list(driver.guests) == [kept], seconds=10)


async def test_an_older_guest_is_adopted_and_sent_nothing_new(running, driver, monkeypatch):
    def was_polled(sandbox_id):
        return any(request["op"] == "usage" for request in driver.guests[sandbox_id].requests)

    async with running() as registry:
        old, new = [(await registry.create(SPEC, "", ANN)).sandbox.id for _ in range(2)]
    del driver.guests[old].description["version"]
    driver.guests[old].requests.clear(), driver.guests[new].requests.clear()
    monkeypatch.setattr(quotas, "POLL_SECONDS", 0.01)
    async with running() as registry:
        (await registry.get(new, ANN)).require_version(1, "a feature")
        with refused("GUEST_OUTDATED"):
            (await registry.get(old, ANN)).require_version(1, "a feature")
        await eventually(lambda: was_polled(new), seconds=10)
        assert not was_polled(old)
