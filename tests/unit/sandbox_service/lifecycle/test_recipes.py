import pytest

from sandbox_service.lifecycle.recipes import recipes_for
from workcell.sandbox import v1 as pb

UNKNOWN = "No match for argument: hello\nError: Unable to find a match: hello\n"
SKIPPED = "Error: Failed to download metadata for repo 'r': Cannot download repomd.xml\n"


@pytest.mark.parametrize(
    ("output", "reason", "named"),
    [(UNKNOWN, "PACKAGE_NOT_FOUND", "hello"), (SKIPPED + UNKNOWN, "INSTALL_FAILED", "repo 'r'")],
)
def test_a_repository_that_dnf_skipped_is_not_blamed_on_the_name(output, reason, named):
    [recipe] = recipes_for(pb.SandboxSpec(packages=["hello"]), "channel")
    error = recipe.diagnose(pb.Exit(code=1, reason=pb.EXIT_REASON_EXITED), output)
    assert error.reason == reason and named in error.message.partition(":")[2]
