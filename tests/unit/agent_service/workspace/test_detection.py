"""The setup and the toolchains that a project's files call for."""

import json
import re
import subprocess

import pytest
import tomlkit
from hypothesis import given, settings
from hypothesis import strategies as st
from packaging.specifiers import SpecifierSet

from agent_service.workspace.detection.choice import choose
from agent_service.workspace.detection.project import Demands
from agent_service.workspace.detection.versions import dotted, satisfies
from agent_service.workspace.tree import Tree
from workcell.sandbox import v1 as sandbox_pb

DEFAULT_IMAGE = {"node": "22.17.0", "npm": "", "python3": "3.11.2", "pip": "", "cmake": "3.25.1"}
APPLICATION = '[project]\nname = "app"\ndependencies = ["httpx>=0.28"]\n'
LIBRARY = '[build-system]\nrequires = ["flit"]\n[project.optional-dependencies]\ntest = ["x"]\n'
GROUPS = """[dependency-groups]
test = ["respx", {include-group = "base"}]
base = ["six", {include-group = "test"}]
"""
POETRY = '[tool.poetry]\nname = "my-app"\n[tool.poetry.group.test]\noptional = true\n'
BERRY_LOCK = "# Generated.\n\n__metadata:\n  version: 6\n"
POM = "<project><maven.compiler.release>{}</maven.compiler.release></project>\n"


def package(**fields):
    return {"package.json": json.dumps({"name": "app"} | fields, indent=2)}


def choice_for(files, programs=DEFAULT_IMAGE, may_add_toolchains=True, **demands):
    """Like `compute`, it fetches only the files that are asked for."""
    tree = Tree("\0".join(files).encode())
    while (
        choice := choose(tree, programs, may_add_toolchains, Demands(**demands))
    ) and tree.wanted:
        path = tree.wanted.pop()
        tree.entries[path] = sandbox_pb.ReadSnapshotResponse(
            kind=sandbox_pb.SNAPSHOT_ENTRY_KIND_FILE, data=files[path].encode()
        )
    return choice


def abridged(command):
    command = re.sub(r'^mkdir .*"\$PWD"/(\S+)/\*.*', r"PATH \1", command)
    return re.sub(r"npm install --global .* ", "get ", command).removesuffix(" --no-audit")


# With the start of each command.
SETUPS = [
    ({"app.py": ""}, []),
    ({"pyproject.toml": "[tool.ruff]\n"}, []),
    (
        {"requirements.txt": "six\n", "requirements-dev.txt": "", "requirements/test.txt": ""},
        ["pip install -r requirements.txt -r requirements-dev.txt -r requirements/test.txt"],
    ),
    ({"pyproject.toml": APPLICATION}, ["pip install 'httpx>=0.28'"]),
    ({"pyproject.toml": APPLICATION + GROUPS, "src/a": ""}, ["pip install -e . respx six"]),
    ({"pyproject.toml": LIBRARY, "CMakeLists.txt": ""}, ["pip install -e '.[test]'"]),
    ({"setup.py": "setup(extras_require={'tests': []})\n"}, ["pip install -e '.[tests]'"]),
    ({"pyproject.toml": LIBRARY.replace("flit", "hatch-vcs")}, ["git describe --tags"]),
    (
        {"pyproject.toml": LIBRARY + GROUPS + "[tool.uv.workspace]\n", "uv.lock": ""},
        ["pip install uv", "uv sync --all-packages --extra test --group test", "PATH .venv/bin"],
    ),
    (
        {"pyproject.toml": POETRY},
        [
            "pip install poetry",
            "POETRY_VIRTUALENVS_IN_PROJECT=true poetry install --no-interaction --with test --no-r",
            "PATH",
        ],
    ),
    (
        {"pyproject.toml": LIBRARY, "pdm.lock": ""},
        ["pip install 'pdm[locked]'", "python3 -m venv .venv && pdm install", "PATH"],
    ),
    (package(), ["npm install --no-package-lock", "PATH node_modules/.bin"]),
    (package() | {"package-lock.json": "", "yarn.lock": ""}, ["npm ci", "PATH"]),
    (
        package(packageManager="pnpm@9.1.0+sha512.ab") | {"package-lock.json": ""},
        ["get pnpm@9.1.0", "pnpm config", "pnpm install --no-frozen-lockfile", "PATH"],
    ),
    (
        package() | {"pnpm-lock.yaml": "lockfileVersion: '6.0'\n"},
        ["get pnpm@8", "pnpm config", "pnpm install --frozen-lockfile", "PATH"],
    ),
    (
        package(engines={"pnpm": "^9"}) | {"pnpm-workspace.yaml": ""},
        ["get pnpm@9", "pnpm config", "pnpm install", "PATH"],
    ),
    (
        package() | {"yarn.lock": "# yarn lockfile v1\n"},
        ["get yarn@1", "yarn install --non-interactive --frozen-lockfile", "PATH"],
    ),
    (
        package() | {"yarn.lock": BERRY_LOCK},
        ["get @yarnpkg/cli-dist@3", "yarn config", "yarn install --immutable", "PATH"],
    ),
    (
        package(packageManager="yarn@4.5.0"),
        ["get @yarnpkg/cli-dist@4.5.0", "yarn config", "yarn install", "PATH"],
    ),
    (package(packageManager="yarn@1.0.0; id"), ["get yarn@1.0.0", "yarn install --non-", "PATH"]),
    ({"CMakeLists.txt": ""}, ["cmake -S . -B build", "cmake --build build"]),
    ({"go.mod": "module a\n"}, ["go mod download"]),
    ({"go.mod": "module a\n", "vendor/modules.txt": ""}, []),
    ({"Cargo.toml": "[workspace]\n", "setup.py": ""}, ["cargo fetch", "pip install -e ."]),
    ({"pom.xml": ""}, ["mvn --batch-mode", "mvn --batch-mode"]),
    ({"build.gradle": ""}, ["echo 'allprojects"]),
]
TOOLCHAINS = [
    (package(engines={"node": ">=18"}) | {".nvmrc": "lts/*\n"}, []),
    (package() | {".nvmrc": "v22.1.0\n"}, []),
    (package() | {".nvmrc": "# Why.\n\nv20.11.1\n"}, ["nodejs=20"]),
    (package() | {".nvmrc": "lts/hydrogen\n"}, ["nodejs=18"]),
    (package() | {".node-version": "24\n"}, ["nodejs=24"]),
    (package() | {".tool-versions": "ruby 3.3\nnodejs 16.1.0\n"}, ["nodejs=16"]),
    (package(engines={"node": "^20.19 || >=24"}), ["nodejs=24"]),
    (package(engines={"node": "^22.20"}), ["nodejs=22"]),
    (package(engines={"node": "18.17.1"}), ["nodejs=18"]),
    ({"pyproject.toml": APPLICATION + 'requires-python = ">=3.9"\n'}, []),
    ({"pyproject.toml": APPLICATION + 'requires-python = ">3.11"\n'}, []),
    ({"pyproject.toml": APPLICATION + 'requires-python = ">=3.13"\n'}, ["python=3.13"]),
    ({"pyproject.toml": APPLICATION + 'requires-python = ">=3.8,<3.11"\n'}, ["python=3.10"]),
    ({"pyproject.toml": '[tool.poetry.dependencies]\npython = "^3.12"\n'}, ["python=3.12"]),
    ({".python-version": "3.11.9\n"}, []),
    ({".python-version": "pypy3.10\n"}, []),
    ({".python-version": "3.12.4\n"}, ["python=3.12"]),
    ({".python-version-default": "3.14\n"}, ["python=3.14"]),
    ({".python-version-default": "3.14\n", ".python-version": "3.13\n"}, ["python=3.13"]),
    (
        {".python-version": "3.12.4\n", "pyproject.toml": APPLICATION, "uv.lock": ""},
        ["python=3.12.4"],
    ),
    ({"go.mod": "module a\n\ngo 1.22\n"}, ["go>=1.22"]),
    ({"go.mod": "go 1.22\ntoolchain go1.23.1\n"}, ["go>=1.23.1"]),
    ({"Cargo.toml": '[package]\nrust-version = "1.74"\n'}, ["rust>=1.74"]),
    ({"Cargo.toml": "[package]\n", "rust-toolchain": "1.80.1\n"}, ["rust=1.80"]),
    (
        {"Cargo.toml": "[package]\n", "rust-toolchain.toml": '[toolchain]\nchannel = "stable"\n'},
        ["rust"],
    ),
    ({"CMakeLists.txt": "cmake_minimum_required(VERSION 3.10...3.31)\n"}, []),
    ({"CMakeLists.txt": "cmake_minimum_required(VERSION 3.28)\n"}, ["cmake>=3.28"]),
    ({"pom.xml": POM.format("1.8")}, ["openjdk=17", "maven"]),
    ({"pom.xml": POM.format("1.6")}, ["openjdk=8", "maven"]),
    ({"pom.xml": POM.format(21)}, ["openjdk=21", "maven"]),
    ({"pom.xml": "", ".java-version": "temurin64-11.0.2\n"}, ["openjdk=11", "maven"]),
    ({"build.gradle.kts": "kotlin { jvmToolchain(11) }\n"}, ["openjdk=11", "gradle"]),
]
PROJECTS = [files for files, _ in [*SETUPS, *TOOLCHAINS]]


@pytest.mark.parametrize(("files", "starts"), SETUPS)
def test_the_setup_that_manifests_imply(files, starts):
    commands = list(map(abridged, choice_for(files).commands))

    assert len(commands) == len(starts) and all(map(str.startswith, commands, starts)), commands


@pytest.mark.parametrize(("files", "expected"), TOOLCHAINS)
def test_a_toolchain_is_asked_for_only_where_the_images_will_not_do(files, expected):
    assert [t for t in choice_for(files).toolchains if t != "pytest"] == expected
    assert not choice_for(files, may_add_toolchains=False).toolchains


@pytest.mark.parametrize(
    ("manifest", "lock", "strict"),
    [
        ("pyproject.toml", "uv.lock", "uv sync --locked"),
        ("pyproject.toml", "pdm.lock", "pdm install --check"),
        ("Cargo.toml", "Cargo.lock", "cargo fetch --locked"),
    ],
)
def test_a_lock_file_that_must_be_current_is_not_rewritten(manifest, lock, strict):
    files = {manifest: APPLICATION, lock: ""}

    assert strict in choice_for(files, current_locks={lock}).steps[0]
    assert strict not in choice_for(files).steps[0]


@pytest.mark.parametrize(
    ("steps", "option"),
    [
        (["npm install --legacy-peer-deps"], " --legacy-peer-deps"),
        (["npm i -g npm", "npm ci --no-fund --force && npm test"], " --force"),
        (["npm ci", "npm ci --force"], ""),
        (["npm install --force typescript", "pnpm install --force"], ""),
        (["true # npm ci --force"], ""),
    ],
)
def test_npm_overlooks_peer_conflicts_only_if_the_projects_ci_always_does(steps, option):
    workflow = "".join(f"- run: {step}\n" for step in steps)
    choice = choice_for(package() | {".github/workflows/ci.yml": workflow})

    assert choice.steps[0] == f"npm install --no-package-lock{option} --no-audit"


def test_what_the_callers_image_cannot_run_is_left_out_with_a_note():
    choice = choice_for(package() | {"go.mod": ""}, {"go": "1.24"}, may_add_toolchains=False)

    assert choice.commands == ["go mod download"]
    assert choice.notes == ["The image has no npm, so that part is left out."]


@pytest.mark.parametrize("text", ["not valid", "[]", "[" * 100_000, "a = " + "[" * 100_000])
def test_a_broken_manifest_implies_nothing_and_is_named(text):
    choice = choice_for({"package.json": text, "pyproject.toml": text, "requirements.txt": ""})

    assert choice.commands == ["pip install -r requirements.txt"]
    assert choice.broken == ["pyproject.toml", "package.json"]


@pytest.mark.parametrize("listed", [["a\0b"], ["a" * 100] * 200])
def test_requirements_that_fit_no_command_fail_the_setup(listed):
    manifest = tomlkit.dumps({"project": {"dependencies": listed}})
    [command] = choice_for({"pyproject.toml": manifest}).commands
    ended = subprocess.run(["sh", "-c", command], capture_output=True, text=True)

    assert ended.returncode == 1 and "Give the set-up yourself" in ended.stderr


@pytest.mark.parametrize("files", PROJECTS)
def test_a_bom_crlf_and_unread_files_change_nothing(files):
    choice = choice_for(files)
    windows = {name: "\ufeff" + text.replace("\n", "\r\n") for name, text in files.items()}
    unread = {name: "other" for name in files if name not in choice.read}

    assert choice_for(windows) == choice_for(files | unread) == choice


KEYS = """project dependencies optional-dependencies dependency-groups include-group test tool uv
    poetry group name requires-python required-version build-system requires engines node pnpm
    packageManager devEngines runtime version volta package rust-version""".split()
TEXTS = st.sampled_from([">=3.12", "yarn@4.1.0", "$(id) '", "-x", "\0"]) | st.text(max_size=8)
TABLES = st.dictionaries(
    st.sampled_from(KEYS),
    st.recursive(
        TEXTS | st.booleans(),
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner),
        max_leaves=6,
    ),
)


@settings(max_examples=60)
@given(st.sampled_from(PROJECTS), TABLES, TEXTS)
def test_any_content_gives_well_formed_commands_and_toolchains(files, table, text):
    dumps = {"json": json.dumps(table), "toml": tomlkit.dumps(table)}
    choice = choice_for({name: dumps.get(name.rpartition(".")[2], text) for name in files})

    assert all(re.fullmatch(r"[a-z]+(>?=[0-9.]+)?", each) for each in choice.toolchains)
    assert not subprocess.run(["sh", "-nc", "\n".join(choice.commands)]).returncode


PARTS = st.integers(0, 3)


@given(
    st.tuples(PARTS, PARTS, PARTS),
    st.lists(
        st.tuples(
            st.sampled_from(["<", "<=", ">", ">=", "~="]), st.lists(PARTS, min_size=2, max_size=3)
        ),
        max_size=3,
    ),
)
def test_ranges_agree_with_pep_440(version, comparators):
    wanted = ", ".join(sign + dotted(bound) for sign, bound in comparators)

    assert satisfies(version, wanted, pad=True) == (dotted(version) in SpecifierSet(wanted))


@pytest.mark.parametrize(
    ("wanted", "allowed", "refused"),
    [
        ("^18.2", (18, 20, 0), (19, 0, 0)),
        ("^0.10.1", (0, 10, 5), (0, 11, 0)),
        ("~18.2.1", (18, 2, 9), (18, 3, 0)),
        ("18.x", (18, 2, 9), (20, 0, 0)),
        ("16 - 18", (18, 9, 0), (19, 0, 0)),
        (">18", (19, 0, 0), (18, 9, 0)),
        (">= v14 <17 || >=20", (16, 0, 0), (18, 0, 0)),
        (">=3.8, !=3.9.*", (3, 10, 0), (3, 9, 1)),
    ],
)
def test_npms_ranges_and_wildcards(wanted, allowed, refused):
    assert satisfies(allowed, wanted) and not satisfies(refused, wanted)
