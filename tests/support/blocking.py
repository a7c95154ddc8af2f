"""Runs a service, and reports each place where it blocks its event loop while it serves.

    python -m tests.support.blocking REPORT MODULE [ARGUMENT...]

The call then goes ahead, since the service might swallow an exception.
"""

import runpy
import sys
import traceback
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

from blockbuster import BlockBuster

# These read the program's own code, once.
READING_CODE = [
    ("<frozen importlib._bootstrap>", ["_find_and_load"]),
    ("coverage/control.py", ["_should_trace"]),
    ("fastapi/routing.py", ["_extract_endpoint_context"]),
    ("temporalio/worker/_worker.py", ["load_default_build_id"]),
]
# The locks are those of queues and logs, held for microseconds, and the others reach no disk.
IGNORED = ("threading.", "os.path.abspath", "os.getcwd")


class Detector:
    def __init__(self, report):
        self.is_on = False
        self._report = Path(report)
        self._seen = set()

    def install(self):
        for name, function in BlockBuster().functions.items():
            if not name.startswith(IGNORED):
                allowed = [*READING_CODE, *function.can_block_functions]
                check = partial(self._check, name, allowed, function.can_block_predicate)
                function.can_block_predicate = check
                function.activate()

    def _check(self, name, allowed, is_harmless, /, *arguments, **options):
        if not self.is_on or is_harmless(*arguments, **options):
            return True
        stack = traceback.StackSummary.extract(traceback.walk_stack(None), lookup_lines=False)
        location = tuple(f"  {frame.filename}:{frame.lineno} in {frame.name}\n" for frame in stack)
        if location not in self._seen and not any(
            frame.filename.endswith(file) and frame.name in functions
            for frame in stack
            for file, functions in allowed
        ):
            self._seen.add(location)
            with self._report.open("a") as report:
                report.write(f"{name} blocked the event loop:\n{''.join(location)}")
        return True


def main():
    _, report, *sys.argv = sys.argv
    detector = Detector(report)
    detector.install()
    from workcell._server import serving

    serve = serving.serving

    @asynccontextmanager
    async def watched(*arguments, **options):
        async with serve(*arguments, **options) as address:
            detector.is_on = True
            try:
                yield address
            finally:
                detector.is_on = False

    serving.serving = watched
    runpy.run_module(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
