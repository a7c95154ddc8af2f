"""The warm pool, as the registry uses it."""

from sandbox_service.drivers.base import engine_down
from sandbox_service.lifecycle import pool
from tests.support.services import eventually
from workcell._server.auth import OPERATOR_TENANT, Caller
from workcell.sandbox import v1 as pb

CALLER = Caller(OPERATOR_TENANT)


async def filled(registry, size):
    await eventually(lambda: len(registry.pools[0].ready) == size, seconds=10)
    return [sandbox.id for sandbox in registry.pools[0].ready]


async def create(registry, **spec):
    return (await registry.create(pb.SandboxSpec(**spec), "", CALLER)).sandbox.id


async def test_a_warm_sandbox_serves_one_caller_and_is_replaced(running, driver):
    async with running(pool_size=1) as registry:
        [warm] = await filled(registry, 1)
        assert await create(registry, env={"A": "b"}) == warm
        assert driver.guests[warm].requests[-1]["env"] == {"A": "b"}
        assert await filled(registry, 1) != [warm]
    assert list(driver.guests) == [warm]


async def test_a_spec_with_other_limits_gets_a_new_sandbox(running):
    async with running(pool_size=1) as registry:
        warm = await filled(registry, 1)
        assert await create(registry, limits={"processes": 64}) not in warm
        assert await filled(registry, 1) == warm


async def test_sandboxes_of_an_image_that_was_replaced_are_removed(running, driver):
    async with running(pool_size=2) as registry:
        stale = await filled(registry, 2)
        driver.image_version = 2
        assert driver.guests[await create(registry)].image.id == "default@2"
        await eventually(lambda: driver.guests.keys().isdisjoint(stale), seconds=10)


async def test_a_sandbox_that_died_while_it_waited_is_not_handed_out(running, driver):
    async with running(pool_size=1) as registry:
        [dead] = await filled(registry, 1)
        await driver.remove(dead)
        assert await create(registry) in driver.guests


async def test_the_pool_fills_once_the_engine_is_back(running, driver, monkeypatch):
    monkeypatch.setattr(pool, "RETRY_SECONDS", 0.01)
    driver.start_error = engine_down()
    async with running(pool_size=1) as registry:
        await eventually(lambda: driver.starts > 1, seconds=10)
        assert not registry.pools[0].ready
        driver.start_error = None
        await filled(registry, 1)
