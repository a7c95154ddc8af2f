"""What the journal says of each try of the checks."""

from dataclasses import dataclass, field

from agent_service.journal.metadata import EventMetadata, Judgement
from workcell.agent import v1 as pb


@dataclass
class Runs:
    checks: list[pb.Check] = field(default_factory=list)
    setup_failure: pb.CommandRun | None = None
    service_failure: pb.CommandRun | None = None

    @property
    def failed_before_checks(self) -> bool:
        return bool(self.setup_failure or self.service_failure)

    def is_over(self, checks: int) -> bool:
        return self.failed_before_checks or len(self.checks) >= checks


@dataclass
class Trial:
    patched: Runs = field(default_factory=Runs)
    originals: Runs = field(default_factory=Runs)
    """With the original tests put back. It has only the checks that `judgement` repeats."""
    judgement: Judgement = field(default_factory=Judgement)

    def apply(self, event: pb.Event, metadata: EventMetadata) -> None:
        is_original = metadata.with_originals or event.check.with_original_tests
        runs = self.originals if is_original else self.patched
        if event.HasField("check"):
            runs.checks.append(event.check)
        elif event.HasField("service") and not event.service.passed:
            runs.service_failure = event.service
        elif event.HasField("setup") and not event.setup.passed:
            runs.setup_failure = event.setup
        self.judgement = metadata.judgement or self.judgement

    def results(self, commands: list[str], baseline: "Trial") -> list[pb.CheckResult]:
        results = [pb.CheckResult(command=command) for command in commands]
        for result, check in zip(results, baseline.patched.checks, strict=False):
            result.before.CopyFrom(check.run)
        for result, check in zip(results, self.patched.checks, strict=False):
            result.passed = check.run.passed
            result.after.CopyFrom(check.run)
            if check.HasField("tests"):
                result.tests.CopyFrom(check.tests)
        for result, paths in zip(results, self.judgement.changed_programs, strict=False):
            result.changed_programs.extend(paths)
        for index, check in zip(self.judgement.repeated, self.originals.checks, strict=False):
            results[index].with_original_tests.CopyFrom(check.run)
            if check.HasField("tests"):
                results[index].original_tests.CopyFrom(check.tests)
        return results
