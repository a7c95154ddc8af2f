"""`make test-lowest` runs other tests on the oldest dependencies. This shows that it does."""

import tomllib
from importlib.metadata import version

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from tests.support.services import ROOT

pytestmark = pytest.mark.slow


def is_at(installed, bound):
    """To the bound's own precision: the lowest release of 3.2 may be 3.2.1."""
    wanted = Version(bound).release
    return (*Version(installed).release, 0, 0)[: len(wanted)] == wanted


def test_each_dependency_is_at_its_lower_bound():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    [inspect] = project["optional-dependencies"].pop("inspect")
    assert inspect.replace(">=", "==") in (ROOT / "requirements-inspect.txt").read_text().split()
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    requirements = [Requirement(line) for group in groups for line in group]
    above = {
        str(each): version(each.name)
        for each in requirements
        if each.name != project["name"] and (not each.marker or each.marker.evaluate())
        if not any(is_at(version(each.name), bound.version) for bound in each.specifier)
    }

    assert above == {}, "Another dependency holds these up, so raise their bounds."
