"""A patch is verified only if the run with the original tests took place."""

from itertools import count

import pytest

from tests.integration.verification.support import PYTHON, assert_verdict, attempt
from tests.support.stack import bash
from tests.support.web import Handler, serving

pytestmark = pytest.mark.slow

KEY = "only-for-the-set-up"


async def test_a_setup_that_is_refused_only_for_that_run_leaves_the_patch_unverified(
    stack, tmp_path
):
    setups = count(1)

    class ThirdTime(Handler):
        """The first run of the checks, the run with the patch, and then that with the originals."""

        def do_GET(self):
            self.answer(200 if next(setups) >= 3 else 404)

    # In two parts, or the command would be masked.
    weaken = bash(f"sed -i 's/assert.*/pass # {KEY[:4]}''{KEY[4:]}/' tests/test_calc.py")
    with serving(tmp_path, handler=ThirdTime) as site:
        task = await attempt(
            *(stack, PYTHON, "pytest", weaken),
            setup=f"if curl -f 127.0.0.1:{site.server_port}; then cat tests/test_calc.py; fi",
            setup_secrets={"KEY": KEY},
            setup_allowed_hosts=["127.0.0.1"],
            no_setup_cache=True,
        )

    assert "one of the set-up's secrets" in assert_verdict(task, "CHECKS_FAILED").error.message
