"""Runs cells, and gathers their events."""

from dataclasses import dataclass
from datetime import timedelta

from workcell.sandbox import v1 as pb


@dataclass
class Ran:
    events: list[pb.RunCodeResponse]

    def of(self, kind):
        return [getattr(event, kind) for event in self.events if event.HasField(kind)]

    @property
    def stdout(self):
        return "".join(self.of("stdout"))

    @property
    def stderr(self):
        return "".join(self.of("stderr"))

    @property
    def error(self):
        assert self.of("error") == [self.events[-1].error], self.events
        return self.events[-1].error

    @property
    def value(self):
        assert not self.of("error"), self.events
        [value] = [result for result in self.of("result") if result.is_value]
        return value.data["text/plain"]


def start(box, code, seconds=0, **fields):
    timeout = timedelta(seconds=seconds)
    return box.stub.RunCode(
        pb.RunCodeRequest(sandbox_id=box.id, code=code, timeout=timeout, **fields)
    )


async def run(box, code, seconds=0, **fields):
    return Ran([event async for event in start(box, code, seconds, **fields)])
