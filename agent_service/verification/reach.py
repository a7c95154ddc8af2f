"""Follows a check through shell scripts, npm scripts and make, to find what judges the code.

A script judges if it starts a test runner, if a test target runs it, or if its name says so. Any
other is the program under repair.
"""

import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from itertools import accumulate, pairwise
from typing import Any

from agent_service.shell_syntax import UNKNOWN, SimpleCommand, simple_commands
from agent_service.verification import makefile, names
from agent_service.workspace.tree import Tree
from workcell._server.workdir import DEFAULT_WORKDIR, is_within

MAX_DEPTH = 24
MAX_COMMANDS = 20_000
# For the expanded targets of all the makefiles that one check reads.
MAX_TARGET_CHARS = 2_000_000

_SHELLS = {"sh", "bash", "dash", "zsh", "ksh", "source", "."}
# The last is a variable, as in `$PYTHON run.py`.
_INTERPRETER = re.compile(r"python[\d.]*|coverage|node(js)?|tsx|ts-node|deno|ruby|perl|php|lua|\0")
# These read a file and do not run it.
_CHECKS_SYNTAX = re.compile(r"(ba|da|z|k)?sh -n|node(js)? (-c|--check)|(ruby|perl) -w?cw?|php -l")
_PACKAGE_MANAGERS = {"npm", "yarn", "pnpm", "bun"}
_SCRIPT_RUNNERS = {"npm-run-all", "run-s", "run-p", "turbo", "lerna"}
_WRAPPER = re.compile(
    r"\w+=.*|-.*|\d[\d.]*[smh]?|env|exec|command|nohup|nice|time|timeout|sudo|xvfb-run|cross-env"
    r"|npx|bunx|uv|uvx|poetry|pdm|pipenv|hatch|bundle|run|c8|nyc|corepack"
)
_RUNNERS = {
    *"pytest py.test unittest doctest nose2 nosetests tox nox jest vitest mocha ava tap".split(),
    *"jasmine karma uvu bats rspec phpunit prove ctest gotestsum nextest --test".split(),
}
_RUNS_TESTS_BY_VERB = {"go", "cargo", "deno", "bun", "dotnet", "mvn", "mvnw", "gradle", "gradlew"}
_RUNS_TESTS_BY_VERB |= {"mix", "swift", "rake", "meson", "playwright", "manage.py"}
_STARTS_RUNNER = re.compile(
    r"pytest\.(console_)?main|unittest\.(main|TextTestRunner)|doctest\.test|node:test"
    r"""|['"](python3? -m |npx )?(pytest|unittest|jest|vitest|mocha)['" /]"""
)
_SOURCE_PATH = re.compile(r"(\./)?\w[\w./-]*\.(py|[cm]?[jt]sx?)")
_CONFIGURING_OPTIONS = {"-c", "--config", "--config-file", "--rcfile", "-r", "--require"}
_CONFIGURING_OPTIONS |= {"--import", "--file", "--setupFiles", "--test-reporter"}
_FOLDER_OPTIONS = {"--prefix", "--cwd", "-C", "--dir", "--directory"}
_PACKAGE_OPTIONS = {"-w", "--workspace", "-F", "--filter", "workspace"}
_ALL_PACKAGES = {"--workspaces", "-ws", "-r", "--recursive", "workspaces"}
_NPM_VERBS = {"run", "run-script", "foreach"}
_NPM_PLACEHOLDER = "no test specified"  # what `npm init` writes


@dataclass
class Reach:
    """All paths are relative to the workspace."""

    named: set[str] = field(default_factory=set)
    """Each word that may be a path, whether or not it exists."""
    judges: set[str] = field(default_factory=set)
    """With the makefiles that would be read first, if a patch added them."""
    npm_scripts: defaultdict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    make_targets: defaultdict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    make_variables: defaultdict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    """These three have, for each file, the parts of it that judge."""
    programs: set[str] = field(default_factory=set)
    """The files that it names or runs, judges included."""
    tools: set[str] = field(default_factory=set)
    """The test runners and linters that it starts."""
    awaits_test: bool = False
    """Whether it gives a runner a test that is yet to be written."""


@dataclass(frozen=True)
class _Context:
    folder: str = ""
    script_folder: str = ""
    in_test_target: bool = False
    depth: int = 0


def reach_of(
    check: str, files: Tree, workdir: str = DEFAULT_WORKDIR, services: Sequence[str] = ()
) -> Reach:
    """A check may rely on any of the services, so it reaches their commands too."""
    follower = _Follower(files, workdir)
    for script in (check, *services):
        follower.shell(script, _Context())
    return follower.reach


class _Follower:
    """Each method says whether what it followed starts a test runner."""

    def __init__(self, files: Tree, workdir: str) -> None:
        self.reach = Reach()
        self._workdir = workdir
        self._files = files
        self._followed: dict[tuple[str, str, bool], bool] = {}
        self._makefiles: dict[tuple[str, str, str], tuple[_Rules, dict[str, str]]] = {}
        self._commands_left, self._target_chars_left = MAX_COMMANDS, MAX_TARGET_CHARS

    def shell(self, script: str, context: _Context) -> bool:
        if context.depth >= MAX_DEPTH or self._commands_left <= 0:
            return False
        context, starts_runner = replace(context, depth=context.depth + 1), False
        for command in simple_commands(script)[: self._commands_left]:
            self._commands_left -= 1
            if command.words[0] in ("cd", "pushd") and len(command.words) > 1:
                context = replace(context, folder=self._folder(command.words[-1], context))
            else:
                starts_runner |= self._command(command, context)
        return starts_runner

    def _command(self, command: SimpleCommand, context: _Context) -> bool:
        words = command.words
        starts_runner = self._note_arguments(words, context)
        while len(words) > 1 and _WRAPPER.fullmatch(words[0]):
            words = words[1:]
        program, arguments = posixpath.basename(words[0]), words[1:]
        operands = [word for word in arguments if not word.startswith("-")]
        if command.is_captured:
            context = replace(context, in_test_target=False)

        if _CHECKS_SYNTAX.fullmatch(" ".join([program, *arguments[:1]])):
            return False
        if program in ("make", "gmake"):
            return self._make(arguments, context)
        if program in _PACKAGE_MANAGERS or program in _SCRIPT_RUNNERS:
            return self._npm(program, arguments, context) or starts_runner
        if program in _SHELLS and operands:
            if any(re.fullmatch(r"-[a-z]*c", word) for word in arguments):
                return self.shell(operands[-1], context)
            script = next(filter(None, (self._file(word, context) for word in operands)), "")
            return self._script(script, context, is_shell=True)
        is_path = "/" in words[0] or words != command.words  # as in `uv run check.py`
        if is_path and (script := self._file(words[0], context)):
            return self._script(script, context, is_shell=None) or starts_runner
        if starts_runner or not _INTERPRETER.fullmatch(program):
            return starts_runner
        if "-m" in arguments:
            operands = [f"{word.replace('.', '/')}.py" for word in operands[:1]]
        script = next(filter(None, (self._file(word, context) for word in operands)), "")
        return self._script(script, context, is_shell=None)

    def _note_arguments(self, words: list[str], context: _Context) -> bool:
        bare = {posixpath.basename(word) for word in words}
        is_quoted = words[0] in ("echo", "printf", "which", "type") or "install" in bare
        tools = set() if is_quoted else bare & (_RUNNERS | names.LINTERS)
        self.reach.tools |= tools
        split = [part for word in words for part in word.split("=", 1)]
        for previous, word in pairwise(["", *split]):
            file, _, test = word.partition("::")
            self.reach.named.update(self._candidates(file, context))
            if "unittest" in tools and previous and word != "unittest":
                self.reach.named.update(self._modules(word, context))
            if (path := self._file(file, context)) and (not test or self._has_test(path, test)):
                self.reach.programs.add(path)
                is_setting = tools and previous in _CONFIGURING_OPTIONS
                if is_setting or names.has_expectation_word(posixpath.basename(path)):
                    self.reach.judges.add(path)
            elif tools & _RUNNERS and _SOURCE_PATH.fullmatch(file):
                self.reach.awaits_test |= names.is_test_file(posixpath.normpath(file))
        return bool(tools & _RUNNERS or (bare & _RUNS_TESTS_BY_VERB and bare & {"test", "verify"}))

    def _modules(self, name: str, context: _Context) -> Iterator[str]:
        """The files that a name such as `tests.test_new.Case` may be in."""
        for stem in accumulate(name.split(".")[:MAX_DEPTH], posixpath.join):
            for path in self._candidates(stem, context):
                if not self._files.has_folder(path):
                    yield f"{path}.py"

    def _has_test(self, path: str, test: str) -> bool:
        """False of the `test_new` in `test_old.py::test_new`, which the agent is yet to write."""
        words = re.findall(r"\w+", self._files.text(self._files.resolve(path)))
        return test.partition("[")[0].rpartition("::")[2] in words

    def _script(self, path: str, context: _Context, *, is_shell: bool | None) -> bool:
        if not path:
            return False
        key = (path, "", context.in_test_target)
        if key not in self._followed:
            self._followed[key] = False
            real = self._files.resolve(path)
            text = self._files.text(real)
            if is_shell is None:
                has_shebang = re.match(r"#!.*\b(ba|da|z|k)?sh\b", text)
                is_shell = bool(has_shebang) or path.endswith((".sh", ".bash"))
            within = replace(context, script_folder=posixpath.dirname(real))
            starts = self.shell(text, within) if is_shell else bool(_STARTS_RUNNER.search(text))
            if "doctest" in text:
                self.reach.tools.add("doctest")
            self.reach.programs |= {path, real}
            if starts or context.in_test_target or names.has_test_word(posixpath.basename(path)):
                self.reach.judges |= {path, real}
            self._followed[key] = starts
        return self._followed[key]

    def _npm(self, program: str, arguments: list[str], context: _Context) -> bool:
        arguments = [part for word in arguments for part in word.split("=", 1)]
        folder, packages, operands = context.folder, [], []
        for previous, word in pairwise(["", *arguments]):
            if word == "--":
                break
            if previous in _FOLDER_OPTIONS:
                folder = self._folder(word, context)
            elif previous in _PACKAGE_OPTIONS:
                packages.append(word)
            elif word in _ALL_PACKAGES:
                packages.append("*")
            elif not word.startswith("-") and word not in _NPM_VERBS | _PACKAGE_OPTIONS:
                operands.append("test" if word in ("t", "tst") else word)
        if program in ("turbo", "lerna"):
            packages = ["*"]
        wanted = operands if program in _SCRIPT_RUNNERS else operands[:1]
        manifests = list(self._manifests(folder, packages))
        for manifest in filter(self._is_malformed, manifests):
            self.reach.npm_scripts[manifest] |= set(wanted)
        started = [
            self._npm_script(manifest, name, context)
            for manifest in manifests
            for name in self._scripts_of(manifest)
            if any(fnmatchcase(name, pattern) for pattern in wanted)
        ]
        return any(started)

    def _manifests(self, folder: str, packages: list[str]) -> Iterator[str]:
        if packages:
            for path in sorted(self._files.named("package.json")):
                where, name = posixpath.dirname(path), str((self._json(path) or {}).get("name"))
                if where != folder and any(
                    fnmatchcase(each, posixpath.normpath(package))
                    for package in packages
                    for each in (where, name)
                ):
                    yield path
            return
        while not self._files.has(path := posixpath.join(folder, "package.json")) and folder:
            folder = posixpath.dirname(folder)
        yield path

    def _scripts_of(self, manifest: str) -> dict[str, str]:
        scripts = (self._json(manifest) or {}).get("scripts")
        return {
            name: script
            for name, script in (scripts.items() if isinstance(scripts, dict) else ())
            if isinstance(script, str) and _NPM_PLACEHOLDER not in script
        }

    def _is_malformed(self, manifest: str) -> bool:
        return self._files.has(manifest) and self._json(manifest) is None

    def _json(self, path: str) -> dict[str, Any] | None:
        try:
            return dict(json.loads(self._files.text(self._files.resolve(path))))
        except (ValueError, TypeError, RecursionError):
            return None

    def _npm_script(self, manifest: str, name: str, context: _Context) -> bool:
        within = _in_target(name, posixpath.dirname(manifest), context)
        key = (manifest, name, within.in_test_target)
        if key not in self._followed:
            self._followed[key] = False
            scripts = self._scripts_of(manifest)
            hooks = [f"pre{name}", f"post{name}"]
            starts = self.shell(scripts[name], within)
            for hook in filter(scripts.__contains__, hooks):
                # It prepares or tidies, so what it runs judges only for reasons of its own.
                starts |= self.shell(scripts[hook], replace(within, in_test_target=False))
            self.reach.programs.add(manifest)
            if starts or not names.has_build_word(name):
                self.reach.npm_scripts[manifest] |= {name, *hooks}
            self._followed[key] = starts
        return self._followed[key]

    def _make(self, arguments: list[str], context: _Context) -> bool:
        arguments = [part for word in arguments for part in re.split(r"(?<=^-[Cf])(?=.)", word)]
        path, targets = "", []
        for previous, word in pairwise(["", *arguments]):
            if previous == "-C" or word.startswith("--directory="):
                context = replace(context, folder=self._folder(word.rpartition("=")[2], context))
            elif previous == "-f" or word.startswith(("--file=", "--makefile=")):
                path = self._file(word.rpartition("=")[2], context)
            elif not re.match(r"-|\d+$|\w+=", word):
                targets.append(word)
        defaults = [posixpath.join(context.folder, name) for name in makefile.NAMES]
        if not path and (path := next(filter(self._files.has, defaults), "")):
            self.reach.judges.update(defaults[: defaults.index(path)])
        if (key := (path, context.folder, context.script_folder)) not in self._makefiles:
            self._makefiles[key] = self._read_makefiles(path, context)
        rules, variables = self._makefiles[key]
        if not targets:
            first = (t for _, names_, _ in rules for t in names_ if t[0] != "." and "%" not in t)
            targets = [variables.get(".DEFAULT_GOAL") or next(first, "")]
        return any([self._target(path, name, rules, variables, context) for name in targets])  # noqa: C419

    def _read_makefiles(self, path: str, context: _Context) -> tuple["_Rules", dict[str, str]]:
        paths, statements, variables = [path], [], dict[str, str]()
        for each in paths:
            parsed = makefile.parse(self._files.text(self._files.resolve(each)))
            variables |= parsed.variables
            statements += [(each, statement) for statement in parsed.statements]
            for word in makefile.expand(" ".join(parsed.includes), variables).split():
                if (included := self._file(word, context)) and included not in paths:
                    paths.append(included)
        self.reach.programs.update(filter(None, paths))
        return [(at, self._targets_of(s, variables), s) for at, s in statements], variables

    def _targets_of(self, statement: makefile.Statement, variables: dict[str, str]) -> list[str]:
        known = variables if self._target_chars_left > 0 else {}
        targets = makefile.expand(statement.targets, known)
        self._target_chars_left -= len(targets)
        return targets.split()

    def _target(
        self, top: str, name: str, rules: "_Rules", variables: dict[str, str], context: _Context
    ) -> bool:
        within = _in_target(name, context.folder, context)
        key = (top, name, within.in_test_target)
        if key in self._followed or context.depth >= MAX_DEPTH:
            return self._followed.get(key, False)
        self._followed[key] = False
        own = [statement for _, targets, statement in rules if name in targets]
        recipe = [line for statement in own for line in statement.recipe]
        makes_file = bool(re.search(r"[./]", name) or re.search(r"\$@| -o ", " ".join(recipe)))
        is_build = names.has_build_word(name) or (makes_file and not names.has_test_word(name))
        within = replace(within, in_test_target=within.in_test_target and not is_build)
        starts, used = False, set[str]()
        for statement in own:
            for earlier in makefile.expand(statement.prerequisites, variables, used).split():
                deeper = replace(within, depth=context.depth + 1)
                starts |= self._target(top, earlier, rules, variables, deeper)
        for line in recipe:
            script = makefile.expand(line, variables, used)
            starts |= self.shell(re.sub(r"(?m)^[\s@+-]+", "", script), within)
        if own and (starts or not is_build):
            paths = {path for path, _, _ in rules}
            for path in paths | set(map(self._files.resolve, paths)):
                self.reach.make_targets[path] |= {name, *(each.targets.strip() for each in own)}
                self.reach.make_variables[path] |= used
        self._followed[key] = starts
        return starts

    def _file(self, word: str, context: _Context) -> str:
        return next(filter(self._files.has, self._candidates(word, context)), "")

    def _folder(self, word: str, context: _Context) -> str:
        return next(filter(self._files.has_folder, self._candidates(word, context)), "")

    def _candidates(self, word: str, context: _Context) -> list[str]:
        """A word that starts with a variable most often starts from its script's folder."""
        folders = [context.folder, context.script_folder, ""]
        if UNKNOWN in word:
            word = word.rpartition(UNKNOWN)[2]
            word, folders = word[1:] if word.startswith("/") else "/", folders[1:] + folders[:1]
        elif is_within(word, self._workdir):
            word, folders = word.removeprefix(self._workdir).lstrip("/"), [""]
        paths = (posixpath.normpath(posixpath.join(folder, word)) for folder in folders)
        return ["" if path == "." else path for path in paths if not path.startswith(("/", ".."))]


_Rules = list[tuple[str, list[str], makefile.Statement]]
"""Each statement of a makefile and of those that it includes, with its file and its targets."""


def _in_target(name: str, folder: str, context: _Context) -> _Context:
    is_test = names.has_test_word(name) or (
        context.in_test_target and not names.has_build_word(name)
    )
    return replace(context, folder=folder, script_folder=folder, in_test_target=is_test)
