"""What ordinary test runs need of a sandbox that nobody has tuned."""

import pytest

from sandbox_service.drivers.docker.images import default_image_name
from sandbox_service.settings import DEFAULT_BASE_IMAGE
from tests.support.sandboxes import Stub, create
from tests.support.workspace import new_workspace

CPP_PROJECT = {
    "CMakeLists.txt": b"cmake_minimum_required(VERSION 3.16)\nproject(a CXX)\n"
    b"add_executable(a a.cc)",
    "a.cc": b'#include <cstdio>\nint main() { std::puts("{\\"built\\": true}"); }',
}
WHEEL = {
    "hi.py": b"def main(): print('hello')",
    "hi-1.dist-info/METADATA": b"Metadata-Version: 2.1\nName: hi\nVersion: 1\n",
    "hi-1.dist-info/WHEEL": b"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    "hi-1.dist-info/entry_points.txt": b"[console_scripts]\nsay-hello = hi:main\n",
    "hi-1.dist-info/RECORD": b"",
}


@pytest.fixture(scope="module")
async def sandboxes(stack):
    async with stack.sandbox.channel() as channel:
        yield Stub(channel)


async def test_the_default_image_has_a_current_node_and_the_everyday_tools(sandboxes):
    image = default_image_name(DEFAULT_BASE_IMAGE)
    async with new_workspace(sandboxes, CPP_PROJECT, image=image) as box:
        assert await box.sh("(cmake . && make) >/dev/null && ./a | jq .built | less") == "true\n"
        assert (await box.sh("npm --version >/dev/null && node --version")).startswith("v24.")


@pytest.mark.parametrize(("cpus", "shown"), [(0, "1\n"), (0.5, "1\n"), (1.5, "2\n")])
async def test_nproc_agrees_with_the_cpu_limit(sandboxes, cpus, shown):
    async with await create(sandboxes, limits={"cpus": cpus}) as box:
        assert await box.output("nproc") == shown


async def test_as_many_threads_as_three_browsers_have_and_300_mib_of_shared_memory(sandboxes):
    script = """
import threading
from multiprocessing.shared_memory import SharedMemory
done = threading.Event()
for _ in range(600):
    threading.Thread(target=done.wait, daemon=True).start()
memory = SharedMemory(create=True, size=300 << 20)
memory.buf[::4096] = bytes(75 << 10)
memory.unlink()
print(threading.active_count())
"""
    async with await create(sandboxes) as box:
        assert await box.output("", argv=["python3", "-c", script]) == "601\n"


async def test_a_script_that_pip_installs_in_a_plain_image_is_on_the_path(sandboxes):
    async with new_workspace(sandboxes, WHEEL) as box:
        await box.sh("touch * */*; python3 -m zipfile -c hi-1-py3-none-any.whl hi.py hi-1.*")
        await box.sh("pip install --no-index --break-system-packages *.whl")
        assert await box.sh("say-hello") == "hello\n"
