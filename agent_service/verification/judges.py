"""Finds what a patch changes of the things that judge it, and how to put the originals back."""

import posixpath
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

from agent_service.isolation import TooCostlyError, run_isolated
from agent_service.journal.test_report import TestReport
from agent_service.verification import inline_tests, manifests, names
from agent_service.verification.reach import Reach, reach_of
from agent_service.workspace.changes import Changes, Kind
from agent_service.workspace.patches import PathRules
from agent_service.workspace.sandbox_client import SandboxHandle
from agent_service.workspace.tree import Tree, compute
from workcell._server.offloading import offload
from workcell._server.workdir import workdir_of
from workcell.agent import v1 as pb
from workcell.sandbox import v1 as sandbox_pb

Splice = Callable[[bytes, bytes], bytes]
"""From a file's old and new content, gives the new with the old tests."""

MAX_SPLICE_CPU_SECONDS = 10  # Honest source of the largest size takes about one.
# Learning whether one is a link takes a call to the sandbox.
MAX_PATHS_SURVEYED = 2000

_VITE_CONFIG = re.compile(r"vite\.config\.[cm]?[jt]s")
_MANIFEST = re.compile(rf"pyproject\.toml|setup\.cfg|package\.json|{_VITE_CONFIG.pattern}")
_JAVASCRIPT = (".js", ".jsx", ".mjs", ".cjs", ".ts", ".tsx", ".mts", ".cts")


@dataclass
class Originals:
    whole: set[str] = field(default_factory=set)
    """The files that go back as they were, or are removed."""
    spliced: dict[str, bytes] = field(default_factory=dict)
    """The files of which only parts go back, with their content then."""

    @property
    def paths(self) -> set[str]:
        return self.whole | self.spliced.keys()


async def find_judges(
    sandbox: SandboxHandle, base: str, request: pb.RunTaskRequest, reports: list[TestReport | None]
) -> "Judges":
    """`reports` has each check's report on the untouched workspace, which is `base`."""
    workdir, services = workdir_of(request.sandbox), [each.command for each in request.services]

    def survey(tree: Tree) -> tuple[list[Reach], dict[str, str]]:
        reaches = [reach_of(check, tree, workdir, services) for check in request.checks]
        return reaches, _links_to_settings(tree)

    (reaches, links), tree = await compute(sandbox, base, survey)
    return await offload(Judges, sandbox, tree, request, reaches, links, reports)


def _links_to_settings(tree: Tree) -> dict[str, str]:
    """The manifests and runners' files that are links, by their targets."""
    shallowest = sorted(tree.paths, key=lambda path: (path.count("/"), path))[:MAX_PATHS_SURVEYED]
    settings = (
        path
        for path in reversed(shallowest)
        if _MANIFEST.fullmatch(posixpath.basename(path))
        or names.configures_checks(path, names.LINTERS)
    )
    return {target: path for path in settings if (target := tree.resolve(path)) != path}


class Judges:
    def __init__(
        self,
        sandbox: SandboxHandle,
        tree: Tree,
        request: pb.RunTaskRequest,
        reaches: list[Reach],
        links: dict[str, str],
        reports: list[TestReport | None],
    ) -> None:
        self._sandbox, self._tree, self._links = sandbox, tree, links
        self._rules, self._reaches = PathRules(request), reaches
        self._scripts = {path for reach in reaches for path in reach.judges}
        self._tools = {tool for reach in reaches for tool in reach.tools}
        self._linters = self._tools & names.LINTERS
        self._suites = {path for report in reports for path in _files_with_tests(report)}
        self._had_tests = [self._could_judge(*each) for each in zip(reaches, reports, strict=True)]

    def _could_judge(self, reach: Reach, report: TestReport | None) -> bool:
        """Whether the check had any test to weaken."""
        if any(map(names.is_test_file, reach.programs)) or reach.tools & names.LINTERS:
            return True
        invocations = report.invocations if report else []
        if any(invocation.suites for invocation in invocations):
            return True
        # A runner that crashed, hung or could not start says nothing of the tests that it has.
        # Node's does not start if a file is missing.
        if invocations and all(
            each.ending == "complete" or (each.runner == "node --test" and reach.awaits_test)
            for each in invocations
        ):
            # While one of its paths is missing, a runner does not look at the others.
            return reach.awaits_test and self._names_folder_with_tests(reach)
        has_tests = not self._tree.is_whole or any(map(names.is_test_file, self._tree.paths))
        return has_tests or any(map(self._tree.has, reach.judges))

    def _names_folder_with_tests(self, reach: Reach) -> bool:
        folders = tuple(posixpath.join(p, "") for p in filter(self._tree.has_folder, reach.named))
        return any(p.startswith(folders) and names.is_test_file(p) for p in self._tree.paths)

    def checks_to_repeat(self, changed_tests: set[str]) -> list[int]:
        """The indexes of the checks that must pass with the originals too."""
        return [
            index
            for index, reach in enumerate(self._reaches)
            if changed_tests
            and (self._had_tests[index] or changed_tests & (reach.judges | reach.programs))
        ]

    def changed_programs(self, changed: Iterable[str], changed_tests: set[str]) -> list[list[str]]:
        programs = {path for path in changed if not names.is_test_file(path)} - changed_tests
        return [sorted(programs & (reach.programs | reach.named)) for reach in self._reaches]

    def is_judge(self, path: str) -> bool:
        """Whether its name alone shows that the whole file is to go back."""
        return not self._rules.is_editable(path) and (
            self._rules.is_protected(path)
            or names.is_test_file(path)
            or names.configures_checks(path, self._linters)
        )

    async def originals(self, changes: Changes) -> Originals:
        found = Originals()
        added = {path for path, kind in changes.kinds.items() if kind is Kind.ADDED}
        for path, splice in await offload(self._sort, changes, added, found.whole):
            old, new = [await self._read(snapshot, path) for snapshot in (changes.base, changes.to)]
            # A patch must not get its changes past in a file that is hard to read.
            if old is None or new is None:
                found.whole.add(path)
                continue
            if (spliced := await _spliced(splice, old, new)) == old != new:
                found.whole.add(path)
            elif spliced != new:
                found.spliced[path] = spliced
        if tests := added & found.whole:
            found.whole -= await self._built_by_name(tests, changes)
        return found

    def _sort(self, changes: Changes, added: set[str], whole: set[str]) -> list[tuple[str, Splice]]:
        """Adds to `whole`, and gives the files that have to be read."""
        judged = (r for r, had in zip(self._reaches, self._had_tests, strict=True) if had)
        asked_for = {path for r in judged for path in r.named if not self._tree.has_folder(path)}
        mixed = []
        for path in changes.kinds:
            name = self._links.get(path, path)  # What a runner knows it by.
            if self._rules.is_editable(path) or self._rules.is_editable(name):
                continue
            if path in added and path not in self._scripts:
                folders = (path[:i] for i, char in enumerate(f"{path}/") if char == "/")
                if not any(self._had_tests) or not asked_for.isdisjoint(folders):
                    continue
            if self.is_judge(path) or self.is_judge(name):
                whole.add(path)
            elif splice := self._splice_for(name, is_added=path in added):
                mixed.append((path, splice))
            elif path in self._scripts or path in self._suites:
                whole.add(path)
        return mixed

    def _splice_for(self, path: str, *, is_added: bool) -> Splice | None:
        name = posixpath.basename(path)
        if name == "pyproject.toml":
            return partial(manifests.as_text, partial(manifests.pyproject, linters=self._linters))
        if name == "setup.cfg":
            return partial(manifests.as_text, partial(manifests.setup_cfg, linters=self._linters))
        if name == "package.json":
            scripts = self._parts(lambda reach: reach.npm_scripts.get(path))
            splice = partial(manifests.package_json, linters=self._linters, scripts=scripts)
            return partial(manifests.as_text, splice)
        if _VITE_CONFIG.fullmatch(name):
            return inline_tests.vite_config
        if targets := self._parts(lambda reach: reach.make_targets.get(path)):
            variables = self._parts(lambda reach: reach.make_variables.get(path))
            return partial(inline_tests.put_back, find=inline_tests.make_rules(targets, variables))
        if is_added or (path in self._scripts and names.has_test_word(name)):
            return None
        judges = path in self._scripts or path in self._suites
        if name.endswith(".rs"):
            return partial(inline_tests.put_back, find=inline_tests.rust_tests)
        if name.endswith(".py") and (judges or "doctest" in self._tools):
            return partial(inline_tests.python_source, judges)
        if name.endswith(_JAVASCRIPT) and judges:
            return partial(inline_tests.inline_or_whole, inline_tests.vitest_blocks, judges)
        return None

    def _parts(self, of: Callable[[Reach], set[str] | None]) -> set[str]:
        return {name for reach in self._reaches for name in of(reach) or ()}

    async def _built_by_name(self, tests: set[str], changes: Changes) -> set[str]:
        """New tests that a changed build file lists. Without them, nothing would build."""
        listed: set[str] = set()
        for path in filter(names.is_build_file, changes.kinds):
            if not self.is_judge(path):
                words = set(re.findall(rb"[\w.+-]+", await self._read(changes.to, path) or b""))
                listed |= {test for test in tests if posixpath.basename(test).encode() in words}
        return {path for path in listed if names.is_test_file(path)}

    async def _read(self, snapshot: str, path: str) -> bytes | None:
        """None for a link, and for a file that is too large to take apart."""
        entry = await self._sandbox.read_snapshot(snapshot, path)
        is_file = entry.kind in (sandbox_pb.SNAPSHOT_ENTRY_KIND_FILE, 0)
        return entry.data if is_file and len(entry.data) == entry.size_bytes else None


async def _spliced(splice: Splice, old: bytes, new: bytes) -> bytes:
    try:
        return await offload(run_isolated, MAX_SPLICE_CPU_SECONDS, splice, old, new)
    except TooCostlyError:
        return old


def _files_with_tests(report: TestReport | None) -> set[str]:
    return {
        suite.path
        for invocation in (report.invocations if report else ())
        for suite in invocation.suites
        if suite.passed or suite.failed or suite.errors
    }
