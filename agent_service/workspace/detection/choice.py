"""Chooses the setup. The choice is a pure function of the files and of the image's programs."""

from collections.abc import Mapping

from agent_service.workspace.detection import java, native, node, python
from agent_service.workspace.detection.project import Demands, Project, SetupChoice
from agent_service.workspace.tree import Tree

MAX_COMMAND_BYTES = 16 * 1024
_UNFIT = (
    "echo 'A manifest lists more than a command can hold, or has a control character in a "
    "requirement. Give the set-up yourself.' >&2; exit 1"
)


def choose(
    tree: Tree, programs: Mapping[str, str], may_add_toolchains: bool, demands: Demands
) -> SetupChoice:
    project = Project(tree, programs, may_add_toolchains, demands)
    choice = project.choice
    for detect in (native.detect_go, native.detect_cargo, java.detect, python.detect, node.detect):
        detect(project)
    # A Python package that has native code runs CMake itself, with options of its own.
    if not (project.first("setup.py") or "build-system" in project.toml("pyproject.toml")):
        native.detect_cmake(project)
    for commands in (choice.installers, choice.steps):
        commands[:] = [command if _fits(command) else _UNFIT for command in commands]
    choice.notes += [f"{path} can't be parsed, so it is ignored." for path in choice.broken]
    choice.read = sorted({*tree.entries, *tree.wanted})
    return choice


def _fits(command: str) -> bool:
    return command.isprintable() and len(command.encode()) <= MAX_COMMAND_BYTES
