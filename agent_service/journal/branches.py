"""What the journal says of each branch: its plan, what it spent, and how it ended."""

from agent_service.journal.spending import usage_from_proto, usage_to_proto
from agent_service.model.protocol import Usage
from agent_service.proto_values import usage_in
from workcell.agent import v1 as pb


def new_branch(event: pb.Event) -> pb.BranchResult:
    plan = event.branch_started.plan
    return pb.BranchResult(branch=event.branch, plan=plan, usage=usage_to_proto(Usage()))


def count_event(branch: pb.BranchResult, event: pb.Event) -> None:
    if usage := usage_in(event):
        total = usage_from_proto(branch.usage) + usage_from_proto(usage)
        branch.usage.CopyFrom(usage_to_proto(total))
    branch.steps += event.HasField("model_turn")
    if event.HasField("branch_ended"):
        branch.last_sequence, branch.verified = event.sequence, event.branch_ended.verified
        if event.branch_ended.HasField("error"):
            branch.error.CopyFrom(event.branch_ended.error)


def has_ended(branch: pb.BranchResult) -> bool:
    return bool(branch.last_sequence)
