"""The ways of running a task that `make eval` can compare."""

from argparse import ArgumentTypeError
from dataclasses import dataclass, field

from evals.cases import Case
from workcell.agent import v1 as pb

STEPS_A_TRY = 40
MAX_SECONDS = 900
FORMS = "default, model=NAME, escalation=NAME,NAME, attempts=N or branches=N, joined by +"


@dataclass(frozen=True)
class Strategy:
    name: str = ""
    """Empty outside a comparison, where the agent is given no check."""
    fields: pb.RunTaskRequest = field(default_factory=pb.RunTaskRequest)

    @classmethod
    def parse(cls, text: str) -> "Strategy":
        fields = pb.RunTaskRequest()
        for part in text.split("+"):
            match part.split("=", 1):
                case ["default"]:
                    pass
                case ["model", name] if name:
                    fields.model.primary = name
                case ["escalation", names] if names:
                    fields.model.escalation.extend(names.split(","))
                case ["attempts" | "branches" as key, n] if n.isdecimal() and len(n) < 4:
                    setattr(fields, key, int(n))
                case _:
                    raise ArgumentTypeError(f"{part!r} is not a strategy. Give {FORMS}.")
        return cls(text, fields)

    def request_for(self, case: Case) -> pb.RunTaskRequest:
        request = pb.RunTaskRequest(goal=case.goal, workspace=pb.Workspace(files=case.files))
        request.MergeFrom(self.fields)
        if self.name:
            request.checks.append(case.visible_command)
        in_turn = max(request.attempts, 1) * max(len(request.model.escalation), 1)
        request.budget.max_steps = STEPS_A_TRY * in_turn * max(request.branches, 1)
        request.budget.max_duration.seconds = MAX_SECONDS * in_turn
        return request
