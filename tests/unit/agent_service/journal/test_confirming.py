"""When a worker asks the store whether its task is still its own."""

from types import SimpleNamespace

import pytest

from agent_service.interruptions import FencedError, StoreUnavailableError
from agent_service.journal import journal
from agent_service.journal.journal import MAX_CONFIRMATIONS, TRUSTED_SECONDS, Journal


class World:
    """The clocks, and a store whose answers can reach the worker late."""

    def __init__(self):
        self.wall = self.steady = 1000.0
        self.asked, self.is_ours, self.before_the_answer_is_read = 0, True, lambda: None
        store = SimpleNamespace(tasks=self, database=SimpleNamespace(is_shared=True))
        state = SimpleNamespace(sequence=1, elapsed=0)
        self.journal = Journal(store, None, None, state, None, sealed=False)

    def time(self):
        return self.wall

    def monotonic(self):
        return self.steady

    def pass_time(self, wall=TRUSTED_SECONDS + 1, steady=TRUSTED_SECONDS + 1):
        self.wall += wall
        self.steady += steady

    async def confirm(self, _):
        self.asked += 1
        if not self.is_ours:
            raise FencedError
        self.before_the_answer_is_read()


@pytest.fixture
def world(monkeypatch):
    monkeypatch.setattr(journal, "time", made := World())
    return made


async def test_an_answer_that_waited_out_a_freeze_is_not_trusted(world):
    def freeze():
        world.pass_time()
        world.is_ours = False

    world.before_the_answer_is_read = freeze
    with pytest.raises(FencedError):
        await world.journal.confirm()


@pytest.mark.parametrize(
    ("passed", "asked"),
    [({"wall": 1, "steady": 1}, 1), ({"steady": 0}, 2), ({"wall": -60}, 2)],
    ids=["a moment", "a suspended machine", "a clock that was set back"],
)
async def test_an_answer_is_trusted_only_while_both_clocks_allow(world, passed, asked):
    await world.journal.confirm()
    world.pass_time(**passed)
    await world.journal.confirm()

    assert world.asked == asked


async def test_a_store_that_is_always_too_slow_stops_the_run(world):
    world.before_the_answer_is_read = world.pass_time
    with pytest.raises(StoreUnavailableError):
        await world.journal.confirm()

    assert world.asked == MAX_CONFIRMATIONS
