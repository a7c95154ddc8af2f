"""The setup sees the patch, and is contained when it does."""

import json
import zipfile
from types import SimpleNamespace

import pytest

from tests.integration.verification.support import (
    CALC,
    FIX,
    NODE,
    PYTHON,
    assert_verdict,
    attempt,
    edit,
    package,
    write,
)
from tests.support.registry import AUTHORIZATION, PASSWORD, TOKEN, registry_in
from tests.support.stack import DONE, bash, call, running_stack
from tests.support.workspace import host_git, tar_of, write_tree
from workcell.agent import v1 as pb
from workcell.sandbox import v1 as sandbox_pb

pytestmark = pytest.mark.slow

ADD_C = "int add(int a, int b) { return a - b; }\nint main(void) { return add(2, 3) != 5; }\n"
SECRET = "hunter2-for-the-set-up"
PIP = "pip install --retries 0 -r requirements.txt"


def publish_more(registry):
    folder = registry.folder
    write_tree(folder, {"simple/other/index.html": b'<a href="/other-1-py3-none-any.whl">o</a>'})
    with zipfile.ZipFile(folder / "other-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("other.py", "def plus(a, b): return a + b")
        wheel.writestr(
            "other-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: other\nVersion: 1"
        )
        wheel.writestr("other-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr("other-1.dist-info/RECORD", "")
    versions = {}
    for version, name in (("1.0.0", "plus"), ("2.0.0", "sum")):
        files = {
            "package/package.json": package(name="sums", version=version).encode(),
            "package/index.js": f"exports.{name} = (a, b) => a + b".encode(),
        }
        (folder / f"sums-{version}.tgz").write_bytes(tar_of(files, mode="w:gz"))
        dist = {"tarball": f"{registry.url}/sums-{version}.tgz"}
        versions[version] = {"name": "sums", "version": version, "dist": dist}
    (folder / "sums").write_text(json.dumps({"name": "sums", "versions": versions}))


@pytest.fixture(scope="module")
async def company(tmp_path_factory):
    """A private registry, and a way to run tasks whose setups download from it."""
    with registry_in(tmp_path_factory.mktemp("registry")) as registry:
        publish_more(registry)
        env = {
            "PIP_INDEX_URL": f"{registry.url}/simple",
            "NPM_CONFIG_REGISTRY": registry.url,
            "NPM_CONFIG_AUDIT": "false",
        }
        defaults = {
            "env": env,
            "setup_allowed_hosts": ["*"],
            "credentials": [sandbox_pb.Credential(host="localhost", value=AUTHORIZATION)],
        }
        async with running_stack(tmp_path_factory.mktemp("stack"), registry.settings) as stack:
            yield SimpleNamespace(
                registry=registry,
                attempt=lambda *given, **fields: attempt(stack, *given, **defaults | fields),
            )


@pytest.mark.parametrize(
    ("setup", "files"),
    [("gcc -o add add.c", {}), ("make -s", {"Makefile": "add: add.c\n\tgcc -o $@ $<\n"})],
)
async def test_what_the_set_up_builds_comes_from_the_patch(stack, setup, files):
    break_it, mend = edit("add.c", "a - b;", "a + ;"), edit("add.c", "a + ;", "a + b;")
    files = files | {"add.c": ADD_C}
    task = await attempt(
        stack, files, "./add", break_it, DONE, mend, setup=setup, max_check_rounds=2
    )

    assert assert_verdict(task, "verified").patch.changed_files == ["add.c"]
    assert "expected expression" in task.of("user_message")[0].text


@pytest.mark.parametrize(
    "setup",
    ["pip install --no-build-isolation --no-index .", "mkdir /tmp/lib; cp src/calc.py /tmp/lib"],
)
async def test_an_installed_copy_of_the_old_code_does_not_stand_in(stack, setup):
    files = {
        "setup.py": "from setuptools import setup\n"
        "setup(name='calc', py_modules=['calc'], package_dir={'': 'src'})\n",
        "src/calc.py": CALC.replace("-", "+"),
        "tests/test_calc.py": PYTHON["tests/test_calc.py"],
    }
    spoil = write({"src/calc.py": "def add(:\n"})
    task = await attempt(stack, files, "PYTHONPATH=/tmp/lib pytest", spoil, setup=setup)

    assert assert_verdict(task, "CHECKS_FAILED").checks[0].before.passed


@pytest.mark.parametrize(
    ("declared", "cause"),
    [("tiny\nno-such-package\n", "no-such-package"), ("\n", "No module named 'tiny'")],
)
async def test_a_wrong_list_of_python_packages_fails(company, declared, cause):
    files = PYTHON | {"requirements.txt": "tiny\n", "calc.py": f"import tiny\n{CALC}"}
    change = write({"requirements.txt": declared})
    task = await company.attempt(files, "pytest", FIX, change, setup=PIP)

    assert cause in assert_verdict(task, "CHECKS_FAILED").error.message


@pytest.mark.parametrize("declared", [{"sums": "^2"}, {}, {"sums": "^1", "no-such-package": "1"}])
async def test_a_wrong_list_of_node_packages_fails(company, declared):
    scripts = {"test": "node --test"}
    files = NODE | {"package.json": package(scripts=scripts, dependencies={"sums": "^1"})}
    change = {
        "package.json": package(scripts=scripts, dependencies=declared),
        "calc.js": "exports.add = require('sums').plus;\n",
    }
    task = await company.attempt(files, "npm test", write(change), bash("npm test"), setup="npm i")

    assert "exit code" not in assert_verdict(task, "CHECKS_FAILED").trace[-1].output


async def test_a_new_package_is_installed_for_the_agent_and_for_the_checks(company):
    change = {"requirements.txt": "other\n", "calc.py": "from other import plus as add\n"}
    look = bash("python -c 'import calc; print(calc.add(1, 1))'; env; cat ~/.netrc ~/.config/pip/*")
    task = await company.attempt(
        PYTHON | {"requirements.txt": ""},
        "pytest",
        *(write(change), call("run_setup"), look),
        setup=PIP,
        credentials=[sandbox_pb.Credential(host=company.registry.url, value=AUTHORIZATION)],
    )

    result = assert_verdict(task, "verified")
    assert result.trace[-1].output.startswith("2\n")
    assert "[secret]" not in result.trace[-1].output
    assert result.patch.changed_files == ["calc.py", "requirements.txt"]
    assert not any(secret in str(task.events) for secret in (TOKEN, PASSWORD))


async def test_the_agent_can_bring_a_lock_file_up_to_date(company):
    scripts = {"test": "node --test"}
    lock = {"name": "app", "lockfileVersion": 3, "packages": {"": {"name": "app"}}}
    files = NODE | {"package.json": package(scripts=scripts), "package-lock.json": json.dumps(lock)}
    change = {
        "package.json": package(scripts=scripts, dependencies={"sums": "^2"}),
        "calc.js": "exports.add = require('sums').sum;\n",
    }
    turns = [write(change), call("run_setup"), call("run_setup", update_lock_files=True)]
    task = await company.attempt(files, "npm test", *turns, bash("npm test"), setup="npm ci")

    result = assert_verdict(task, "verified")
    assert "`npm ci` failed" in result.trace[2].error
    assert "exit code" not in result.trace[4].output
    assert result.patch.changed_files == ["calc.js", "package-lock.json", "package.json"]


async def test_a_detected_set_up_is_chosen_again_for_the_patch(company):
    manifest = '\ufeff[project]\r\nname = "app"\r\ndependencies = []\r\n'
    change = {
        "pyproject.toml": '[project]\nname = "app"\ndependencies = ["other>=1"]\n',
        "calc.py": "from other import plus as add\n",
    }
    files = PYTHON | {"pyproject.toml": manifest}
    check = "python -c 'import calc; assert calc.add(1, 1) == 2'"
    task = await company.attempt(files, check, write(change), detect_setup=True)

    assert_verdict(task, "verified")
    assert [each.commands for each in task.of("setup_detected")] == [[], ["pip install 'other>=1'"]]


async def test_the_agents_code_gets_no_secret_no_upload_and_no_other_host(company):
    registry = company.registry
    probe = f"""echo "secret=$KEY"
    for how in '{registry.url}/page.html' '-d x {registry.url}/up' '{registry.other_url}/open'
    do curl -so /dev/null -w '%{{http_code}} ' $how; done; true"""
    task = await company.attempt(
        PYTHON | {"prepare.sh": f"curl -fso /dev/null {registry.url}/open"},
        "pytest",
        *(FIX, write({"prepare.sh": probe})),
        setup="sh prepare.sh",
        setup_secrets={"KEY": SECRET},
    )

    assert_verdict(task, "verified")
    assert task.of("setup")[-1].output.split() == ["secret=", "200", "403", "000"]


async def test_a_secret_that_the_agent_copied_gets_no_network(company):
    steal = bash('echo "# $(cat /tmp/key)" >>prepare.sh')
    task = await company.attempt(
        PYTHON | {"prepare.sh": "echo $KEY >/tmp/key\n"},
        "pytest",
        *(FIX, steal),
        setup="sh prepare.sh",
        setup_secrets={"KEY": SECRET},
    )

    assert "one of the set-up's secrets" in assert_verdict(task, "CHECKS_FAILED").error.message
    assert len(task.of("setup")) == 1


async def test_secrets_serve_only_a_set_up_that_reads_none_of_the_patch(stack):
    fields = {"setup": 'test -n "$KEY" && cat packages', "setup_secrets": {"KEY": SECRET}}
    files = PYTHON | {"packages": "one\n"}

    unread = await attempt(stack, files, "pytest", FIX, **fields)
    read = await attempt(stack, files, "pytest", FIX, write({"packages": "two\n"}), **fields)

    assert_verdict(unread, "verified")
    result = assert_verdict(read, "SETUP_FAILED")
    assert "`credentials`" in result.error.message
    assert result.patch.changed_files == ["calc.py", "packages"]


async def test_a_set_up_that_reads_the_patch_only_this_time_sees_zeros_and_is_run_again(stack):
    setup = 'if [ -n "$(find calc.py -size +40c)" ]; then echo "${KEY:+secret}" | cat - calc.py; fi'
    longer = edit("calc.py", "a - b", "a + b  # the agent's own words")
    task = await attempt(
        stack, PYTHON, "pytest", longer, setup=setup, setup_secrets={"KEY": SECRET}
    )

    assert_verdict(task, "verified")
    seen = [("secret" in run.output, "agent's" in run.output) for run in task.of("setup")]
    assert seen == [(False, False), (True, False), (False, True)]


@pytest.mark.parametrize(
    "setup", ["sed -i \"s/''/'$KEY'/\" settings.py", "echo \"KEY = '$KEY'\" >>settings.py"]
)
async def test_the_set_ups_edit_stays_out_of_a_file_that_the_agent_edits(stack, setup):
    files = {"settings.py": "TOKEN = ''\nDEBUG = True\n"}
    change = edit("settings.py", "True", "False")
    task = await attempt(
        stack, files, "grep False settings.py", change, setup=setup, setup_secrets={"KEY": SECRET}
    )

    diff = assert_verdict(task, "verified").patch.diff.decode()
    assert diff.partition("@@\n")[2] == " TOKEN = ''\n-DEBUG = True\n+DEBUG = False\n"


@pytest.mark.parametrize(
    ("setup", "path"),
    [
        ("mkdir -p migrations; touch migrations/__init__.py", "migrations/0002.py"),
        ("mkdir -p gen/a; touch gen/a/made", "gen/a/deep/own.txt"),
    ],
)
async def test_a_file_in_a_folder_that_the_set_up_made_is_in_the_patch(stack, setup, path):
    task = await attempt(stack, PYTHON, f"test -e {path}", write({path: "x"}), setup=setup)

    assert assert_verdict(task, "verified").patch.changed_files == [path]


@pytest.mark.parametrize("check", ["./hello.sh", "bash hello.sh", "make -s hello"])
async def test_a_check_may_name_a_file_that_is_yet_to_be_written(stack, check):
    script = bash("echo 'echo hello' >hello.sh; chmod +x hello.sh")
    task = await attempt(stack, {"Makefile": "hello:\n\t./hello.sh\n"}, check, script)

    assert assert_verdict(task, "verified").checks[0].changed_programs == ["hello.sh"]


@pytest.mark.parametrize("check", ["jest", ".venv/bin/pytest", "make -s lint", "env python3.9 -V"])
async def test_a_missing_program_still_ends_the_task_at_no_cost(stack, check):
    task = await attempt(stack, {"Makefile": "lint:\n\truff check\n"}, check)

    assert_verdict(task, "CHECK_CANNOT_START")
    assert not task.requests


async def test_the_patch_is_committed_as_it_is_after_a_merge(stack, tmp_path):
    write_tree(tmp_path, {"source": b"1\n", "generated": b"1\n"})
    author = ("-c", "user.name=a", "-c", "user.email=a@example.com")
    for arguments in (["init"], ["add", "."], [*author, "commit", "-m", "a"]):
        host_git(tmp_path, *arguments)
    files = {
        str(p.relative_to(tmp_path)): p.read_bytes() for p in tmp_path.rglob("*") if p.is_file()
    }
    fields = {"workspace": pb.Workspace(files=files), "setup": "cp source generated"}
    check = 'test -z "$(git status --porcelain)"'

    both = await attempt(stack, {}, check, bash("echo 2 | tee source generated new"), **fields)
    stale = await attempt(stack, {}, check, bash("echo 2 >source"), **fields)

    assert_verdict(both, "verified")
    assert_verdict(stale, "CHECKS_FAILED")
