"""Decides whether an answer ends the task, or goes back to the agent."""

from agent_service.interruptions import TaskFailedError
from agent_service.journal.metadata import EventMetadata, Topic
from agent_service.proto_values import from_struct
from agent_service.runner.run import Run
from agent_service.schemas import parse_json_answer, violations
from agent_service.text import MAX_OUTPUT_CHARS, QUOTED_CHARS, head_and_tail
from agent_service.verification.protection import MAX_NAMED_FILES
from agent_service.verification.verdict import verify
from agent_service.workspace.patches import MAX_STEP_BYTES, names, overwritten_secrets, too_large
from workcell._server.masking import MASK

DEFAULT_CHECK_ROUNDS = 3
MAX_ANSWER_ROUNDS = 3
CHANGED_TEST_ROUNDS = 2


async def accepts(run: Run, answer: str) -> bool:
    request, state = run.request, run.state
    await run.workspace.save(everything=True)
    if state.must_hear_of_loss(state.main):
        return False
    if state.main.truncated:
        problem = "The answer was cut off by the limit on tokens (model.max_tokens)."
        return await _send_back(run, "truncation", problem, "Give it whole, and more briefly.")
    if request.HasField("output_schema") and (problem := await _schema_problem(run, answer)):
        return await _send_back(run, "schema", problem, "Answer again, with only the JSON.")
    if large := names(too_large(state.files), MAX_NAMED_FILES):
        problem = (
            f"A step's changes may take {MAX_STEP_BYTES >> 20} MiB in the patch. These files did "
            f"not fit: {', '.join(large)}."
        )
        return await _send_back(run, "size", problem, "Move the large ones to /tmp.")
    if overwritten := await overwritten_secrets(run.journal, state.files):
        where = ", ".join(overwritten[:MAX_NAMED_FILES])
        problem = f"The changes put {MASK} in place of a secret's real value, in {where}."
        advice = (
            "That word is only how a secret is shown to you. Restore the real text from git or "
            "another copy, and then edit round it."
        )
        return await _send_back(run, "secret", problem, advice)
    if (request.checks or request.protected_paths) and (objection := await verify(run)):
        return await _send_back(run, *objection)
    return True


async def _schema_problem(run: Run, answer: str) -> str:
    try:
        value = parse_json_answer(answer)
    except ValueError as error:
        return f"The answer is not JSON: {error}"
    found = await violations(from_struct(run.request.output_schema), value)
    return "The answer does not satisfy the schema:\n" + "\n".join(found) if found else ""


async def _send_back(run: Run, topic: Topic, problem: str, advice: str, cure: str = "") -> bool:
    """Tells the agent, or fails once it has had its rounds."""
    told = run.state.told
    check_rounds = run.request.max_check_rounds or DEFAULT_CHECK_ROUNDS
    rounds, reason = {
        "truncation": (MAX_ANSWER_ROUNDS, "OUTPUT_TRUNCATED"),
        "schema": (MAX_ANSWER_ROUNDS, "INVALID_OUTPUT"),
        "size": (MAX_ANSWER_ROUNDS, "PATCH_TOO_LARGE"),
        "secret": (MAX_ANSWER_ROUNDS, "SECRET_OVERWRITTEN"),
        "checks": (check_rounds - told["tests"], "CHECKS_FAILED"),
        "tests": (min(CHANGED_TEST_ROUNDS, check_rounds - told["checks"]), "TESTS_CHANGED"),
    }[topic]
    if told[topic] + 1 >= rounds:
        raise TaskFailedError(reason, f"{head_and_tail(problem, QUOTED_CHARS)}\n{cure}".strip())
    text = f"{head_and_tail(problem, MAX_OUTPUT_CHARS)}\n\n{advice}"
    await run.journal.tell("", text, EventMetadata(topic=topic))
    return False
