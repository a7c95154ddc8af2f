"""What holds for a check whatever its runner."""

from tests.integration.test_reports.support import open_project
from tests.integration.test_reports.test_python import FILES

LISTING = "find . ~ -type f -printf '%p %T@\\n' | sort"


async def test_a_second_call_gives_the_same_report_and_runs_nothing(project):
    command = "echo ran >>log; python -m unittest"
    first = await project.check(command, FILES, exec_id="repeated")
    second = await project.check(command, exec_id="repeated")

    assert len(first.outcomes) == 2
    assert (second.report, second.output) == (first.report, first.output)
    assert (await project.shell("cat log")).output == "ran\n"


async def test_no_file_is_left_in_the_workspace_or_the_home(project):
    await project.write(FILES)
    before = await project.shell(LISTING)
    ran = await project.check("rm -rf /tmp/*; python -B -m unittest")

    assert len(ran.outcomes) == 2
    assert (await project.shell(LISTING)).output == before.output


async def test_a_check_with_no_runner_has_no_report(project):
    command = "command -v go cargo; python -c 'import unittest'; echo '<a/>' >a.xml; exit 3"
    ran = await project.check_unchanged(command)

    assert (ran.exit.code, ran.report) == (3, None)


async def test_an_image_with_no_python_and_no_bash_is_enough(stack):
    async with open_project(stack, "workcell-test/busybox") as project:
        ran = await project.check("""echo '<testsuite><testcase name="a"/></testsuite>' >a.xml""")

    assert ran.outcomes == {"a": "passed"}
