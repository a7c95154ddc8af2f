"""Storage grows with what was said and changed."""

import random

import pytest

from tests.integration.tools.support import sql
from tests.support.disks import MIB
from tests.support.stack import DONE, another_agent, apply_patch, bash


@pytest.fixture(scope="module")
async def own(stack, tmp_path_factory):
    async with another_agent(stack, tmp_path_factory.mktemp("growth")) as other:
        yield other


def stored(own):
    pages = "pragma_page_count, pragma_freelist_count, pragma_page_size"
    return sql(own, f"SELECT (page_count - freelist_count) * page_size FROM {pages}")[0][0]


async def test_a_late_turn_of_a_conversation_costs_no_more_than_an_early_one(own):
    chance, sizes, ids = random.Random(1), [], [""]
    answers = [chance.randbytes(3500).hex() for _ in range(41)]
    for answer in answers:
        task = await own.run([{"text": answer}], continue_task_id=ids[-1])
        ids.append(task.assert_succeeded().id)
        sizes.append(stored(own))

    assert sizes[40] - sizes[30] < 1.5 * (sizes[12] - sizes[2])
    for task_id in ids[1:-1]:
        await own.rpc("DeleteTask", task_id=task_id)
    last = await own.run([DONE], continue_task_id=ids[-1])
    assert all(answer in last.told for answer in answers)


async def test_small_changes_to_a_large_new_file_cost_little(own, tmp_path):
    changes = ["echo one >>large", "sed -i '500i two' large", "echo three >>large"]
    before = stored(own)

    task = await own.run([bash("seq 500000 >large"), *map(bash, changes), DONE])

    patch = task.assert_succeeded().result.patch
    assert len(task.of("files_changed")) == 4 and patch.size_bytes > 3 * MIB
    assert stored(own) - before < 1.5 * patch.size_bytes
    lines = [*map(str, range(1, 500001)), "one", "three"]
    lines.insert(499, "two")
    files = await apply_patch(await own.artifact(patch.artifact_id), {}, tmp_path)
    assert files["large"].decode().split() == lines
