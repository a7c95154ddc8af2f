"""The agent's loop. It reads only the folded state, so it starts and recovers in the same way."""

from functools import partial

from agent_service.interruptions import TaskFailedError
from agent_service.journal.conversation import Conversation
from agent_service.journal.metadata import FROM_CALLER, EventMetadata
from agent_service.journal.repetition import STOP_AT_REPEATS
from agent_service.runner.attempts import check_share_of_steps
from agent_service.runner.model_turn import correct_written_call, take_model_turn
from agent_service.runner.project_context import ProjectContext
from agent_service.runner.run import Run
from agent_service.runner.sub_agents import run_sub_agent
from agent_service.runner.tool_executor import ToolExecutor

REPETITION_WARNING = (
    "You are repeating yourself: the same calls or the same failure, several times over. Stop and "
    "re-plan. Say what the results tell you, question what you assumed, and try something "
    "different. If the goal can't be reached, stop now and say why, with give_up if you have it."
)


async def run_agent(run: Run, conversation: Conversation) -> str:
    """Runs one agent until it answers, or proposes plans."""
    executor = ToolExecutor(run, conversation, partial(run_sub_agent, run_agent, run, conversation))
    project = ProjectContext(run, conversation)
    while True:
        await executor.run_calls()
        await correct_written_call(run, conversation)
        await _add_pending_messages(run, conversation)
        if conversation.gave_up:
            raise TaskFailedError("GAVE_UP", conversation.gave_up)
        if conversation.answer is not None or conversation.plans:
            return conversation.answer or ""
        await project.update()
        run.workspace.save_soon()
        await run.check_budget()
        check_share_of_steps(run)
        await take_model_turn(run, conversation)


async def _add_pending_messages(run: Run, conversation: Conversation) -> None:
    add, agent = run.journal.add_message, conversation.id
    if conversation.repetition.stuck:
        raise TaskFailedError(
            "STUCK",
            f"The agent made the same calls, or met the same failure, {STOP_AT_REPEATS} times. "
            "See the trace, and continue the task with a hint.",
        )
    if conversation.repetition.needs_warning:
        await add(agent, REPETITION_WARNING, EventMetadata(topic="repetition"))
    if not conversation.sub_agent:
        for text in run.inbox.unread_messages():
            await add(agent, text, EventMetadata(topic=FROM_CALLER))
    if run.state.needs_loss_notice(conversation):
        await add(agent, conversation.loss, EventMetadata(topic="loss"))
