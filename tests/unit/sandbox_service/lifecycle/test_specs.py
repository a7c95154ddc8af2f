import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandbox_service.lifecycle import specs
from sandbox_service.settings import SandboxSettings
from workcell.errors import InvalidArgumentError
from workcell.sandbox import v1 as pb

SETTINGS = SandboxSettings()


def refusal(**fields):
    try:
        specs.complete(pb.SandboxSpec(**fields), SETTINGS)
    except InvalidArgumentError as error:
        return error.reason
    return None


def test_names_and_versions_are_accepted():
    toolchains = ["rust", "nodejs=22", "go>=1.22.3", "python>=3.10,<3.13", "a=1.*|>=3", "a!=2"]
    assert not refusal(packages=["g++", "libpq-dev", "python3.11"], toolchains=toolchains)


@pytest.mark.parametrize("field", ["packages", "toolchains"])
@pytest.mark.parametrize(
    "name",
    [
        *("", "-y", "--root=/", "bash-", "./a", "a.deb", "a.conda", "a/sid", "http://a.test/a"),
        *("other::a", "a[channel=b]", "a b", "a\n", "a*", "?installed", "a=", "a=1=b", "a" * 129),
    ],
)
def test_anything_but_a_name_is_refused(field, name):
    assert refusal(**{field: [name]}) == "BAD_PACKAGE"


@given(st.text("a1.-=<,|*/: [", max_size=8))
def test_no_accepted_name_is_an_option_a_path_or_a_channel(name):
    if not refusal(toolchains=[name]):
        assert name[0].isalnum() and not {*name} & {*"/: ["}


def test_the_number_of_names_is_bounded():
    assert refusal(packages=[f"p{number}" for number in range(65)]) == "BAD_PACKAGE"


@pytest.mark.parametrize("path", ["", "/testbed", "/testbed/", "/usr/src/app", "/home/dev/.a"])
def test_a_workdir_is_an_absolute_path(path):
    assert not refusal(workdir=path)


@pytest.mark.parametrize(
    "path",
    ["/", "//", "app", "/a/../b", "/a/.", "/a//b", "/a b", "/a\n", "/proc/1", "/home", "/a" * 128],
)
def test_any_other_workdir_is_refused(path):
    assert refusal(workdir=path) == "BAD_WORKDIR"
