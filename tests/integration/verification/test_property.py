"""Over generated setups and patches, a verdict is that of a run from scratch."""

import asyncio
import random
import subprocess

import pytest

from tests.support.stack import DONE, apply_patch, bash, workspace

pytestmark = pytest.mark.slow

FILES = {"a": "1\n", "b": "2\n", "sub/c": "3\n", "sub/d": "4\n"}
NAMES = [*FILES, "new", "sub/new"]
# Each way in which a setup can depend on a file. Some leave no trace in its access time.
STEPS = [
    "cat {}",
    "wc -c <{}",
    "test -e {} && echo there",
    "test -x {} && echo runs",
    "test -L {} && echo link",
    "stat -c %s {}",
    "find . -name '*e*' ! -name seen | sort",
    "grep -r 9 sub | sort",
    "ln {0} hard; cat hard; rm hard",
    "mv {0} moved && cat moved && mv moved {0}",
    "cat {0}; touch -a -d @0 {0}",
    "if [ $(stat -c %s {}) != 2 ]; then cat a; fi",
    "true",
]
CHANGES = [
    *["echo 9 >{}", "echo longer >>{}"] * 3,
    *["rm -f {}", "touch {0}; chmod +x {0}", "ln -sf /dev/null {}"],
]


def from_scratch(folder, setup):
    subprocess.run(["bash", "-c", setup], cwd=folder, check=True)
    return (folder / "seen").read_text()


@pytest.mark.parametrize("seed", range(40))
async def test_the_checks_see_what_a_set_up_on_the_patched_files_gives(stack, tmp_path, seed):
    chance = random.Random(seed)

    def some(templates, most):
        chosen = chance.choices(templates, k=chance.randint(1, most))
        return "\n".join(template.format(chance.choice(NAMES)) for template in chosen)

    setup = f"{{\n{some(STEPS, 3)}\n}} >seen 2>/dev/null; true"
    task = await stack.run(
        [bash(f"{some(CHANGES, 2)}\necho 5 >sub/d"), DONE],
        workspace=workspace(FILES),
        setup=[setup],
        checks=["cat seen"],
    )

    result = task.assert_succeeded().result
    await apply_patch(result.patch.diff, FILES, tmp_path / "merged")
    assert result.checks[0].after.output == await asyncio.to_thread(
        from_scratch, tmp_path / "merged", setup
    )
