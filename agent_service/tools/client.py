"""Tools that run in the caller's process: a call is a wait for `AnswerToolCall`."""

from agent_service.journal.metadata import Json, PastResult
from agent_service.proto_values import from_struct
from agent_service.schemas import violations
from agent_service.text import head_and_tail
from agent_service.tools.context import ToolContext
from agent_service.tools.tool import Effect, Output, Tool, ToolError, bad_arguments, unchecked
from workcell.agent import v1 as pb

MAX_HANDED_CHARS = 64 * 1024


def client_tool(declared: pb.ClientTool) -> Tool:
    schema = {"type": "object", "properties": {}} | from_struct(declared.input_schema)
    description = declared.description
    if declared.requires:
        description += (
            f"\nCall this only after these have succeeded: {', '.join(declared.requires)}."
        )

    async def run(context: ToolContext, arguments: Json) -> Output:
        async def describe() -> pb.InputNeeded:
            past = {name: each for name in declared.requires if (each := context.last_result(name))}
            if missing := [name for name in declared.requires if name not in past]:
                raise ToolError(f"{declared.name} needs {', '.join(missing)} to succeed first.")
            if problems := await violations(schema, arguments):
                raise bad_arguments(problems)
            return pb.InputNeeded(
                required_results={
                    name: await _handed(context, past[name]) for name in declared.requires
                }
            )

        answer = await context.ask(pb.INPUT_KIND_CLIENT_TOOL, describe)
        if not answer.HasField("output"):
            raise ToolError(answer.error or answer.deny)
        return Output(answer.output, keep=True)

    effect = Effect.READS if declared.read_only else Effect.CALLER_RUNS
    return Tool(declared.name, description.strip(), schema, effect, unchecked, run)


async def _handed(context: ToolContext, result: PastResult) -> pb.RequiredResult:
    text = result.output
    if stored := context.stored_output(result.artifact_id):
        text = b"".join([piece async for piece in stored]).decode()
    return pb.RequiredResult(
        output=head_and_tail(text, MAX_HANDED_CHARS),
        artifact_id=result.artifact_id,
        clipped=len(text) > MAX_HANDED_CHARS,
    )
