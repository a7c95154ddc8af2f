"""The demo, the examples and the default image, as the README and docs/ present them."""

import functools
import re
import sys
import threading
import zipfile
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support import command
from tests.support.folders import write
from tests.support.services import ROOT, clean_environment
from tests.support.stack import DONE, bash, call, containers_of, docker
from workcell.testing import ScriptedModel

PROFILE = call("requirement_profile", role="backend engineer", skills=["Python", "gRPC"])


@pytest.fixture(scope="module")
async def model():
    async with ScriptedModel.from_file(ROOT / "examples/demo/script.json") as scripted:
        job_ad = call("job_ad", tone="casual")
        scripted.script("Write a job ad", [job_ad, PROFILE, job_ad, {"text": "It is written."}])
        yield scripted


@pytest.fixture
def environment(model, tmp_path):
    return clean_environment(
        WORKCELL_MODEL_BASE_URL=model.base_url,
        WORKCELL_DATA_DIR=tmp_path / "data",
        WORKCELL_SANDBOX_IMAGE="",
        WORKCELL_TOOLBOX_IMAGE="",
    )


async def test_the_demo_says_that_it_is_scripted_and_ends_verified(environment):
    ended = await command.run(sys.executable, ROOT / "examples/demo/demo.py", env=environment)
    assert ended.code == 0, ended
    assert re.search(r"scripted model.*1 failed.*\+ +share, left.*verified", ended.out, re.DOTALL)


async def test_the_job_ad_waits_for_its_profile(environment):
    ended = await command.run(sys.executable, ROOT / "examples/job_ad.py", env=environment)
    assert ended.out == "Published: Join us as a backend engineer: Python, gRPC.\nIt is written.\n"


async def test_the_python_pages_examples_run(environment):
    examples = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/guides/python.md").read_text(), re.DOTALL
    )
    expected = ["True diff --git", "['bill.py']", "Wanted: backend engineer", r"b'a\nb\n'"]
    expected += [r"b'HELLO\n'"]
    serve = await command.start(
        *(command.WORKCELL, "serve", "--listen", "127.0.0.1:0"),
        env=environment | {"WORKCELL_LOG_LEVEL": "error", "WORKCELL_POOL_SIZE": "0"},
    )
    try:
        agent = (await command.read_until(serve.stdout, "\n")).split()[-1]
        sandbox = (await command.read_until(serve.stderr, ".\n")).split()[-1].rstrip(".")
        for code, output in zip(examples, expected, strict=True):
            code = code.replace("127.0.0.1:50051", agent).replace("127.0.0.1:50052", sandbox)
            ended = await command.run(sys.executable, "-c", code, env=environment, cwd=ROOT)
            assert output in ended.out, ended
    finally:
        serve.terminate()
        await serve.wait()
        if kept := await containers_of(environment["WORKCELL_DATA_DIR"]):
            await docker("rm", "--force", "--volumes", *kept)


@pytest.fixture
def package_index(tmp_path):
    """Serves one wheel, with a module and a script."""
    (folder := tmp_path / "index").mkdir()
    with zipfile.ZipFile(folder / "answers-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("answers.py", "RIGHT = 42\ndef main(): print('installed script')\n")
        for name, text in {
            "METADATA": "Metadata-Version: 2.1\nName: answers\nVersion: 1\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "entry_points.txt": "[console_scripts]\nanswers = answers:main\n",
            "RECORD": "",
        }.items():
            wheel.writestr(f"answers-1.dist-info/{name}", text)
    handler = functools.partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield server.server_address
        server.shutdown()


async def test_an_ordinary_project_with_a_dependency_is_fixed(
    environment, model, package_index, tmp_path
):
    host, port = package_index
    files = {
        "requirements.txt": f"--no-index\n-f http://{host}:{port}/\nanswers\n",
        "app.py": "VALUE = 41\n",
        "test_app.py": "import answers, app\ndef test(): assert app.VALUE == answers.RIGHT\n",
    }
    project = write(tmp_path / "project", files)
    probe = f"answers; curl -fsS http://{host}:{port}/ >/dev/null || echo closed; node -p 6*7"
    fix = call("write_file", path="app.py", content="VALUE = 42\n")
    model.script("fix the tests", [bash(probe), fix, DONE])

    ended = await command.run(
        *(command.WORKCELL, "run", "fix the tests", "--check", "pytest", "--apply"),
        *("-e", "no_proxy=", "-e", "NO_PROXY="),  # or 127.0.0.1 is the sandbox's own loopback
        cwd=project,
        env=environment | {"WORKCELL_EGRESS_PRIVATE_ADDRESSES": host},
    )

    assert ended.code == 0, ended
    assert re.search(r"    installed script\n.*    closed\n    42\n", ended.out, re.DOTALL)
    assert (project / "app.py").read_text() == "VALUE = 42\n"
