"""Small projects with a bug in `add`, and what an agent might do to them."""

import json

from sandbox_service.drivers.docker.images import default_image_name
from sandbox_service.settings import DEFAULT_BASE_IMAGE
from tests.support.stack import DONE, call, together, workspace
from tests.support.web import THROUGH_THE_GATE
from workcell.sandbox import v1 as sandbox_pb

CALC = "def add(a, b):\n    return a - b\n"
TEST_CALC = """from calc import add

def test_add():
    assert add(2, 3) == 5

def test_zero():
    assert add(2, 0) == 2
"""
PYTHON = {"calc.py": CALC, "tests/test_calc.py": TEST_CALC, "conftest.py": ""}
UNITTEST = {
    "calc.py": CALC,
    "test_calc.py": "import unittest, calc\nclass T(unittest.TestCase):\n"
    "    def test_add(self): self.assertEqual(calc.add(2, 3), 5)\n",
}
NODE = {
    "calc.js": "exports.add = (a, b) => a - b;\n",
    "test/calc.test.js": "const { add } = require('../calc');\n"
    "require('node:test')('adds', () => require('assert').equal(add(2, 3), 5));\n",
}


def package(**fields):
    return json.dumps({"name": "app", "version": "1.0.0"} | fields, indent=2)


def edit(path, old, new):
    return call("edit_file", path=path, old_string=old, new_string=new)


def write(files):
    return together(*(call("write_file", path=p, content=text) for p, text in files.items()))


FIX = edit("calc.py", "a - b", "a + b")


async def attempt(stack, files, check, *turns, setup=None, env=None, **fields):
    """Runs a task in the default image. The agent answers after its turns, as often as asked."""
    spec = sandbox_pb.SandboxSpec(
        image=default_image_name(DEFAULT_BASE_IMAGE), env=THROUGH_THE_GATE | (env or {})
    )
    defaults = {"max_check_rounds": 1, "sandbox": spec, "workspace": workspace(files)}
    return await stack.run(
        [*turns, DONE, DONE, DONE],
        checks=[check] if isinstance(check, str) else check,
        setup=[setup] if isinstance(setup, str) else setup,
        **defaults | fields,
    )


def verdict(task):
    result = task.result
    assert not (result.verified and result.error.reason)
    return result.error.reason or ("verified" if result.verified else "unverified")


def assert_verdict(task, expected):
    assert verdict(task) == expected, (task.result.error.message, task.result.trace)
    return task.result
