"""A number that changes is progress, unless it is a timing."""

import pytest

from agent_service.journal.repetition import STOP_AT_REPEATS, Repetition
from agent_service.model.protocol import ToolCall

POLL = [ToolCall("1", "bash", {"command": "./status"})]
UNEVEN = [3.14, 2.71, 9.81, 1.41, 6.02, 1.62, 4.67, 2.5, 8.31, 5.67]


def is_stuck(template, numbers, *, failing):
    repetition = Repetition()
    for number in numbers:
        output = template.format(number, whole=int(number * 100))
        repetition.observe(POLL, [output], [output] * failing)
    return repetition.stuck


@pytest.mark.parametrize("failing", [False, True])
@pytest.mark.parametrize(
    "template",
    ["progress {}%", "error {:.3f} > 0.01", "loss={} samples", "{} GB in", "crc 0x{whole:x}"],
)
def test_a_changing_measure_is_progress(template, failing):
    assert not is_stuck(template, UNEVEN, failing=failing)


@pytest.mark.parametrize(
    "template",
    [
        "1 failed in {}s",
        "--- FAIL: TestSum ({}s)",
        "Time:        {} s",
        "Time: 00:0{}, Memory: 6.00 MB",
        "# duration_ms {}",
        "real\t0m{}s",
        "Finished in {0} seconds, {0} runs/s",
        "x ({whole} ms)",
        "<object at 0x7f3a00{whole:x}> at 1798000000.{whole}",
    ],
)
def test_a_changing_timing_is_not(template):
    assert is_stuck(template, UNEVEN, failing=True)


def test_unless_a_failing_test_of_speed_gets_faster_each_time():
    falling = [5 - step * 0.25 for step in range(STOP_AT_REPEATS)]
    repetition = Repetition()
    for seconds in falling:
        edit = ToolCall("2", "edit_file", {"new_string": str(seconds)})
        repetition.observe([edit, *POLL], [], [f"too slow: {seconds}s"])

    assert not repetition.stuck
