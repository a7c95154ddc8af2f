"""The fold from a journal's events to a task's state."""

from hypothesis import given
from hypothesis import strategies as st

from agent_service.journal.metadata import (
    FROM_CALLER,
    AttachedSandbox,
    CommandSummary,
    EventMetadata,
    InitialState,
    Section,
)
from agent_service.journal.repetition import WARN_AT_REPEATS
from agent_service.journal.state import REBUILT, State
from agent_service.model.protocol import AssistantMessage, ToolCall, UserMessage
from agent_service.model.stored import encode
from workcell.agent import v1 as pb

SANDBOX = AttachedSandbox(id="one", address="", base="base", snapshot="latest")
SECTION = Section("artifact", 0, 10, added=False)


class Journal:
    def __init__(self):
        self.state = State(InitialState(goal="Goal.", messages=[encode(UserMessage("Goal."))]))

    def append(self, metadata=None, **kind):
        # Through its stored form, as after a restart.
        stored = EventMetadata(**metadata or {}).model_dump_json(exclude_defaults=True)
        event = pb.Event(sequence=self.state.sequence + 1, **kind)
        self.state.apply(event, EventMetadata.model_validate_json(stored))

    def turn(self, *commands, text=""):
        """Gives the ids of its calls, which it announces."""
        calls = tuple(ToolCall(each, "bash", {"command": each}) for each in commands)
        message = encode(AssistantMessage("model", text, calls))
        turn = pb.ModelTurn(step=self.state.spending.steps + 1, usage=pb.Usage(prompt_tokens=10))
        self.append({"message": message}, model_turn=turn)
        ids = [call.id for call in self.state.main.calls]
        for call_id in ids:
            self.append(tool_call=pb.ToolCall(call_id=call_id, name="bash"))
        return ids

    def result(self, call_id, output="", **metadata):
        result = pb.ToolResult(call_id=call_id, name="bash", output=output)
        self.append(metadata, tool_result=result)

    def save(self, **sections):
        self.append({"sections": sections, "sandbox": SANDBOX}, files_changed=pb.FilesChanged())

    def say(self, text):
        self.append({"topic": FROM_CALLER}, user_message=pb.UserMessage(text=text))

    def lose_sandbox(self):
        self.append(sandbox_changed=pb.SandboxChanged(state=pb.SANDBOX_STATE_LOST))


@given(st.permutations(range(4)))
def test_results_join_the_history_together_and_in_the_order_of_the_calls(order):
    journal = Journal()
    ids = journal.turn(*"abcd")
    for index in order:
        assert len(journal.state.main.messages) == 2
        journal.result(ids[index], output=str(index))

    assert [message.text for message in journal.state.main.messages[2:]] == [*"0123"]
    assert journal.state.main.calls == []


def test_an_answer_stands_until_someone_says_more():
    journal = Journal()
    journal.turn(text="Done.")
    assert journal.state.main.answer == "Done."

    journal.say("Not quite.")
    assert journal.state.main.answer is None


@given(st.lists(st.dictionaries(st.sampled_from("abc"), st.sampled_from([SECTION, None]))))
def test_a_file_is_changed_if_its_latest_section_says_so(steps):
    journal = Journal()
    for sections in steps:
        journal.save(**sections)

    latest = {path: section for sections in steps for path, section in sections.items()}
    assert journal.state.files == {path: SECTION for path in latest if latest[path]}


def test_a_loss_names_only_the_calls_whose_changes_were_not_stored():
    journal = Journal()
    [stored] = journal.turn("a")
    journal.result(stored, changed_paths=[])
    journal.save(a=SECTION)
    [unstored] = journal.turn("b")
    journal.result(unstored, changed_paths=[])
    journal.turn(text="Done.")
    journal.lose_sandbox()

    state = journal.state
    assert unstored in state.main.loss and stored not in state.main.loss
    assert state.needs_loss_notice(state.main)
    assert (state.sandbox, state.files) == (None, {"a": SECTION})


def test_a_loss_that_costs_nothing_does_not_reopen_an_answer():
    journal = Journal()
    journal.turn(text="Done.")
    journal.lose_sandbox()

    assert journal.state.main.loss == REBUILT
    assert not journal.state.needs_loss_notice(journal.state.main)


def test_a_new_attempt_keeps_only_the_spending_and_the_callers_words():
    journal = Journal()
    journal.result(*journal.turn("a"))
    journal.save(a=SECTION)
    journal.say("Mind the tests.")
    journal.append(attempt_started=pb.AttemptStarted(attempt=2))

    state = journal.state
    assert [message.text for message in state.main.messages] == ["Goal.", "Mind the tests."]
    assert (state.files, state.sandbox, state.spending.total.prompt_tokens) == ({}, None, 10)


def test_a_change_of_files_calls_for_a_new_run_of_the_checks():
    journal = Journal()
    journal.turn(text="Done.")
    first = journal.state.trial
    journal.append({"topic": "tests"}, user_message=pb.UserMessage(text="You changed tests."))
    journal.turn(text="The goal asks for that.")
    assert journal.state.trial == first

    journal.save(a=SECTION)
    assert journal.state.trial != first


def test_a_failure_is_known_by_its_record_and_not_by_its_text():
    def is_warned(passed):
        journal = Journal()
        for number in range(WARN_AT_REPEATS):
            summary = CommandSummary(line=f"cat {number}", passed=passed, is_silent=False)
            journal.result(*journal.turn(summary.line), "log\n[exit code 1]", command=summary)
        return journal.state.main.repetition.needs_warning

    assert is_warned(passed=False) and not is_warned(passed=True)


@given(st.permutations([1, 1, 2, 2, 3, 3]), st.sampled_from([1, 2, 3]))
def test_branches_share_only_their_spending_in_whatever_order_they_write(order, winner):
    journal = Journal()
    journal.append({"sandbox": SANDBOX}, sandbox_changed=pb.SandboxChanged())
    for branch in (1, 2, 3):
        journal.append({"briefing": f"Plan {branch}."}, branch=branch, branch_started={})
    state = journal.state
    assert [fork.sandbox for fork in (state, *state.forks.values())] == [None, SANDBOX, None, None]

    for branch in order:
        message = encode(AssistantMessage("model", f"By {branch}."))
        turn = pb.ModelTurn(step=state.spending.steps + 1, usage=pb.Usage(prompt_tokens=branch))
        journal.append({"message": message}, branch=branch, model_turn=turn)
        changes = {"sections": {f"file{branch}": SECTION}, "sandbox": SANDBOX}
        journal.append(changes, branch=branch, files_changed={})
    assert (len(state.main.messages), state.files) == (1, {})
    journal.append(branch_chosen={"branch": winner})

    texts = [message.text for message in state.main.messages]
    assert texts == ["Goal.", f"Plan {winner}.", f"By {winner}.", f"By {winner}."]
    assert f"Plan {winner}." in state.main.pinned()
    assert (list(state.files), state.forks, state.sequence) == ([f"file{winner}"], {}, 17)
    assert (state.spending.steps, state.spending.by_model["model"].prompt_tokens) == (6, 12)
    assert [each.usage.prompt_tokens for each in state.branches.values()] == [2, 4, 6]
