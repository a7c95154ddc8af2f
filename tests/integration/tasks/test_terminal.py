"""The model gets what a terminal would show of a command's output."""

from tests.support.stack import DONE, bash

FRAMES = r"""
frames() { for n in $(seq $1 $2); do printf '\r\033[32m%s of 1800\033[0m [=====>   ]' $n; done; }
frames 1 900; printf '\r\033[K\033[1;33mwarning:\033[0m disk is slow\n'; frames 901 1800; echo
"""
SHOWN = "warning: disk is slow\n1800 of 1800 [=====>   ]"


async def test_a_warning_among_progress_frames_reaches_the_model_and_the_checks(stack):
    task = await stack.run([bash(FRAMES), DONE], setup=[FRAMES], checks=[FRAMES])

    assert task.assert_succeeded().result.trace[0].output == SHOWN
    assert task.of("setup")[0].output == task.result.checks[0].after.output == f"{SHOWN}\n"
