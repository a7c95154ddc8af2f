"""The math tool, as the model meets it."""

from tests.integration.tools.support import results
from tests.support.stack import call, together


async def test_a_task_gets_a_value_or_a_clear_error(stack):
    calls = [call("math", expression=each) for each in ("(1 + 2) * 3", "9**9**9", "1/0", "pi")]
    value, huge, zero, name = await results(stack, together(*calls))

    assert value.output == "9"
    assert "too large" in huge.error and "by zero" in zero.error and "no names" in name.error
