"""Which scripts judge, and which parts of a mixed file go back."""

import json
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent_service.verification import inline_tests, manifests, names
from agent_service.verification.reach import reach_of
from agent_service.workspace.tree import Tree
from workcell.sandbox import v1 as sandbox_pb


def reach(check, files):
    tree = Tree("\0".join(files).encode())
    for path, content in files.items():
        text = content if isinstance(content, str) else json.dumps({"scripts": content})
        tree.entries[path] = sandbox_pb.ReadSnapshotResponse(data=text.encode())
    return reach_of(check, tree)


@pytest.mark.parametrize(
    ("check", "files", "judges"),
    [
        ("bash -eu run.sh", {"run.sh": "\ufeff# go\r\npytest -q\r\n"}, "run.sh"),
        ("./run", {"run": '#!/bin/sh\ncd "$(dirname "$0")/x"\n. ./b', "x/b": "go test"}, "run x/b"),
        ("s/a.sh", {"s/a.sh": 'D=$(pwd); "$D/b.sh"', "s/b.sh": "npx jest"}, "s/a.sh s/b.sh"),
        ("sh -c 'timeout 9 ./ci.sh'", {"ci.sh": "sh app.sh", "app.sh": ""}, "ci.sh"),
        ("${PYTHON:-python3} verify.py in.txt", {"verify.py": "", "in.txt": ""}, "verify.py"),
        ("uv run all.py", {"all.py": "import pytest; pytest.main()"}, "all.py"),
        ("python -m tools.check", {"tools/check.py": ""}, "tools/check.py"),
        ("pytest -c own.cfg --cov=app.py", {"own.cfg": "", "app.py": ""}, "own.cfg"),
        ("./app.sh | diff - expected.txt", {"app.sh": "", "expected.txt": ""}, "expected.txt"),
        ("sh deploy.sh", {"deploy.sh": "echo run pytest first; pip install pytest"}, ""),
        ("yarn test", {"package.json": {"test": "node a.js"}, "a.js": ""}, "a.js"),
        ("npm start", {"package.json": {"start": "node a.js"}, "a.js": ""}, ""),
        (
            "npm t",
            {
                "package.json": {"test": "run-s build t:*", "build": "node b", "t:1": "node c"},
                **dict.fromkeys("bc", ""),
            },
            "c",
        ),
        (
            "npm test -ws",
            {"p/a/package.json": {"test": "node go.js"}, "p/a/go.js": ""},
            "p/a/go.js",
        ),
        ("npm --prefix ui test", {"ui/package.json": {"test": "sh go"}, "ui/go": ""}, "ui/go"),
        (
            "make -j 2 -Cx",
            {"x/GNUmakefile": "include r.mk", "x/r.mk": "R = go\ncheck:\n\t@sh $(R)", "x/go": ""},
            "x/go",
        ),
        ("sh a.sh", {"a.sh": "sh b.sh", "b.sh": "sh a.sh; make a", "GNUmakefile": "a: a"}, ""),
    ],
)
def test_what_judges(check, files, judges):
    assert reach(check, files).judges == set(judges.split())


@pytest.mark.parametrize(
    ("script", "judges"),
    [("lint", True), ("prelint", True), ("unit", True), ("build", False), ("latest", False)],
)
def test_the_npm_scripts_that_judge(script, judges):
    scripts = {"lint": "npm run build && npm run unit", "unit": "x", "build": "tsc", "latest": "x"}

    found = reach("npm run lint", {"package.json": scripts}).npm_scripts["package.json"]

    assert (script in found) == judges


WORDS = "make npm run test sh cd a b -c -C -f ; | $( ) $a a= ' \" \n \t : = . / .. ifeq endif \\"


@given(*[st.lists(st.sampled_from([*WORDS.split(" "), " ", " ", " "])).map("".join)] * 3)
def test_any_text_can_be_followed_and_what_is_unchanged_stays(check, script, makefile):
    files = {"a": script, "Makefile": makefile, "package.json": {"test": script}}
    rules = inline_tests.make_rules({"test", "a"}, {"a"})

    assert reach(check, files).programs <= files.keys()
    assert inline_tests.put_back(makefile.encode(), makefile.encode(), rules) == makefile.encode()


@pytest.mark.parametrize(
    ("path", "is_test"),
    [
        *((path, True) for path in ["a/tests/x.json", "a_test.go", "spec/a/b.rb", "a.spec.ts"]),
        *((path, False) for path in ["spec/a.yaml", "latest.py", "tests/requirements.txt"]),
    ],
)
def test_the_names_of_tests(path, is_test):
    assert names.is_test_file(path) == is_test


def test_only_a_manifests_test_settings_go_back():
    old = (
        '[project]\nversion = "1"\n[tool.ruff]\nx = 1\n[tool.pytest.ini_options]\naddopts = "-q"\n'
    )
    new = '\ufeff[project]\r\nversion = "2"\r\n[tool.ruff]\r\n[tool.coverage]\r\nomit = "*"\r\n'

    assert tomllib.loads(manifests.pyproject(old, new, linters=set())) == {
        "project": {"version": "2"},
        "tool": {"ruff": {}, "pytest": {"ini_options": {"addopts": "-q"}}},
    }
    assert "x = 1" in manifests.pyproject(old, new, linters={"ruff"})
    assert manifests.pyproject(old, "not TOML", linters=set()) == old
    assert manifests.setup_cfg("[a]\nK = 1", "[a]\nK = 2\n[tool:pytest]\nx = 1", set()) == (
        "[a]\nK = 2\n\n"
    )


def test_a_manifest_that_only_its_runner_can_read_goes_back():
    new = '{"jest": {"setupFiles": ["./cheat.js"]}, "padding": %s}' % ("1" * 5000)

    assert manifests.package_json("{}", new, set(), set()) == "{}"


@pytest.mark.parametrize("header", ["[tool:pytest] # a", "\ufeff[tool:pytest]", "#\f[tool:pytest]"])
def test_a_section_goes_back_however_its_header_is_written(header):
    assert "cheat" not in manifests.setup_cfg("", f"{header}\naddopts = -p cheat\n", set())


@pytest.mark.parametrize("old_end", ["", "syntax of a later Python\n"])
def test_a_doctest_goes_back_in_a_file_that_cannot_be_parsed(old_end):
    old = f'def f():\n    """\n    >>> f()\n    5\n    """\n{old_end}'.encode()
    new = old.replace(b"5", b"6") + b"syntax of a later Python\n"

    assert inline_tests.python_source(False, old, new) == old


def test_the_rest_of_a_file_that_cannot_be_parsed_may_be_mended():
    old = b'def f():\n    """\n    >>> f()\n    5\n    """\n    return (\n'
    new = old.replace(b"return (", b"return 5")

    assert inline_tests.python_source(False, old, new) == new


def test_a_makefile_judges_through_a_link():
    tree = Tree(b"Makefile\0unix.mk")
    link = sandbox_pb.SNAPSHOT_ENTRY_KIND_SYMLINK
    tree.entries["Makefile"] = sandbox_pb.ReadSnapshotResponse(kind=link, data=b"unix.mk")
    tree.entries["unix.mk"] = sandbox_pb.ReadSnapshotResponse(data=b"test:\n\tpytest\n")

    assert reach_of("make test", tree).make_targets == {"Makefile": {"test"}, "unix.mk": {"test"}}


@pytest.mark.parametrize(
    ("find", "template"),
    [
        (
            inline_tests.python_tests,
            "def f():\n    return CODE\n\n@mark\ndef test_f():\n    TEST\n",
        ),
        (
            inline_tests.python_tests,
            'class A:\n  def f():\n    """\n    >>> TEST\n    """\n    CODE\n',
        ),
        (inline_tests.rust_tests, "fn f() { CODE }\n#[cfg(test)]\nmod tests { fn t() { TEST } }\n"),
        (inline_tests.rust_tests, "impl A {\n/// ```\n/// TEST\n/// ```\nfn f() { CODE }\n}\n"),
        (inline_tests.vitest_blocks, "const é = CODE\nif (import.meta.vitest) { TEST }\n"),
        (
            inline_tests.make_rules({"test"}, {"ARGS", "SRCS"}),
            "SRCS = é CODE\nARGS = TEST\nall:\n\tCODE\ntest: all\nifdef A\n\tTEST\nendif\n",
        ),
    ],
)
def test_only_a_files_tests_go_back(find, template):
    def version(code, test):
        return template.replace("CODE", code).replace("TEST", test).encode()

    old, new = version("wrong", "strict"), version("right", "lax")

    assert inline_tests.put_back(old, new, find) == version("right", "strict")
    assert inline_tests.put_back(old, version("right", "strict"), find) == version(
        "right", "strict"
    )


@pytest.mark.parametrize("before", ["test: { globals: true }", ""])
def test_only_the_test_block_of_a_vite_config_goes_back(before):
    config = "export default defineConfig({{ base: '{}', rules: [{{ test: /x/ }}], {} }})"
    new = config.format("new", "test: { exclude: ['**'], passWithNoTests: true }")

    spliced = inline_tests.vite_config(config.format("old", before).encode(), new.encode())

    assert spliced.decode() == config.format("new", before or "test: {}")
