"""What the docs and examples of any release tell users to import. Names are only ever added."""

import pkgutil

import pytest

ERRORS = """AlreadyExists Configuration DeadlineExceeded FailedPrecondition InvalidArgument NotFound
PermissionDenied ResourceExhausted Unauthenticated Unavailable Workcell""".split()
PUBLIC = {
    "workcell": "Agent Client SandboxClient WorkcellError private_services tool".split(),
    "workcell.errors": [f"{name}Error" for name in ERRORS],
    "workcell.settings": ["read_environment"],
    "workcell.testing": ["ScriptedModel", "is_summary_request"],
    "workcell.agent.v1": ["RunTaskRequest", "Event", "Result", "TASK_STATUS_SUCCEEDED"],
    "workcell.agent.v1.agent_pb2_grpc": ["AgentServiceStub"],
    "workcell.sandbox.v1": ["ExecRequest", "SandboxSpec", "EXIT_REASON_EXITED"],
    "workcell.sandbox.v1.sandbox_pb2_grpc": ["SandboxServiceStub"],
}


@pytest.mark.parametrize("module", PUBLIC)
def test_a_public_name_can_be_imported(module):
    imported = pkgutil.resolve_name(f"{module}:")
    assert [name for name in PUBLIC[module] if not hasattr(imported, name)] == []
