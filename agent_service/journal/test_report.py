"""What one run of one check reported. The journal stores it, so fields may only be added."""

from typing import Literal

from pydantic import BaseModel


class Suite(BaseModel):
    """The tests of one file, class or package. A name is listed once for each time that it ran."""

    name: str
    """With a test's name, this identifies the test. Most runners give the file's path."""
    file: str | None = None
    """Relative to the workspace. None if it is the same as `name`, and "" if it is unknown."""
    passed: list[str] = []
    failed: list[str] = []
    skipped: list[str] = []
    errors: list[str] = []
    """Failures that are not tests: of a hook, or with the name "", of loading or compiling.

    If the suite's name is empty or ends with a slash, they concern every suite under it.
    """

    @property
    def path(self) -> str:
        return self.name if self.file is None else self.file


class Invocation(BaseModel):
    """One start of a runner, or one JUnit file."""

    runner: str
    ending: Literal["complete", "stopped", "incomplete"] = "incomplete"
    """It is `stopped` if a failure made the runner leave tests out, as with `pytest -x`."""
    cause: str = ""
    """Why it is incomplete, if that is known."""
    suites: list[Suite] = []


class TestReport(BaseModel):
    __test__ = False  # pytest would collect it by its name

    exit_code: int
    invocations: list[Invocation] = []
    """In the order in which they started."""
    unreadable: str = ""
    """Why the reports could not be collected, if so."""
