import random

import pytest

from tests.support.command import finish


@pytest.fixture
def execute(user, stack):
    return lambda *arguments, **options: user(
        "exec", "--server", stack.sandbox.address, *arguments, **options
    )


async def test_input_output_and_exit_code_are_the_commands_own(execute):
    data = random.Random(0).randbytes(3_000_000)
    ended = await execute("--", "sh", "-c", "cat; echo $0 >&2; exit 7", "--env-file", stdin=data)
    assert (ended.code, ended.output == data, ended.err) == (7, True, "--env-file\n")


async def test_it_works_on_a_copy_of_the_folder(execute, user):
    ended = await execute("-C", ".", "-e", "A=b", "--", "cat answer.txt; echo $A; rm answer.txt")
    assert ended.out == "41\nb\n" and (user.folder / "answer.txt").exists()


async def test_a_limit_is_named_and_an_open_input_holds_nothing_up(user, stack):
    process = await user.start(
        "exec", "--server", stack.sandbox.address, "--timeout", "1", "sleep", "600"
    )
    await process.wait()
    ended = await finish(process)
    assert ended.code > 128 and "timeout" in ended.err
