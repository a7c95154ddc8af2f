import random

import pytest

from tests.support.command import finish
from tests.support.registry import AUTHORIZATION, PASSWORD, registry_in


@pytest.mark.parametrize("service", ["sandbox", "agent"])
async def test_input_output_and_exit_code_are_the_commands_own(user, stack, service):
    command = ("sh", "-c", "cat; echo $0 >&2; exit 7", "--env-file")
    data = random.Random(0).randbytes(3_000_000)
    ended = await user(
        "exec", "--server", getattr(stack, service).address, "--", *command, stdin=data
    )
    assert (ended.code, ended.output == data, ended.err) == (7, True, "--env-file\n")


async def test_it_works_on_a_copy_of_the_folder(user, stack):
    options = ("--server", stack.sandbox.address, "-C", ".", "-e", "A=b")
    ended = await user("exec", *options, "--", "cat answer.txt; echo $A; rm answer.txt")
    assert ended.out == "41\nb\n" and (user.folder / "answer.txt").exists()


async def test_a_limit_is_named_and_an_open_input_holds_nothing_up(user, stack):
    process = await user.start(
        "exec", "--server", stack.sandbox.address, "--timeout", "1", "sleep", "600"
    )
    await process.wait()
    ended = await finish(process)
    assert ended.code > 128 and "timeout" in ended.err


@pytest.mark.parametrize(
    ("options", "statuses"), [((), "200200"), (["--downloads-only"], "200403")]
)
async def test_a_credential_comes_from_a_variable(user, tmp_path, options, statuses):
    status = "curl -s --noproxy '' -o /dev/null -w '%{http_code}'"
    with registry_in(tmp_path / "registry") as registry:
        ended = await user(
            *("exec", "--allow-host", "localhost", "--credential", "localhost=AUTH", *options),
            f"{status} {registry.url}/page.html; {status} -d data {registry.url}",
            env={"AUTH": AUTHORIZATION} | registry.settings,
        )
    assert ended.out == statuses, ended.err


async def test_a_credential_given_in_place_of_its_variable_is_not_repeated(user):
    ended = await user("exec", "--credential", f"localhost={PASSWORD}", "true")
    assert ended.code == 2 and "HOST=VARIABLE" in ended.err and "s3cret" not in ended.err
