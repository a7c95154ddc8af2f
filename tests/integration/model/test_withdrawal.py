"""A call that is no longer wanted by the time that it is on its way."""

from tests.integration.model.support import assert_withdrawn_at_the_last_byte


async def test_a_call_can_be_withdrawn_until_its_last_byte(connect):
    await assert_withdrawn_at_the_last_byte(connect)
