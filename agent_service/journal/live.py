"""The live events of one command or one model call, whose end a late watcher can ask for."""

from collections.abc import Callable

from workcell.agent import v1 as pb

RECAP_CHARS = 8000


class LiveStream:
    """Its caller has masked the text, so a recap may start anywhere."""

    def __init__(self, publish: Callable[[pb.Event], None], agent: str) -> None:
        self._publish = publish
        self._agent = agent
        self._output = self._words = self._call_id = ""

    def write(self, output: pb.ToolOutput) -> None:
        self._output, self._call_id = (self._output + output.text)[-RECAP_CHARS:], output.call_id
        self._publish(pb.Event(tool_output=output, parent_call_id=self._agent))

    def say(self, text: str) -> None:
        if text:
            delta = pb.TextDelta(text=text, first=not self._words)
            self._words = (self._words + text)[-RECAP_CHARS:]
            self._publish(pb.Event(text_delta=delta, parent_call_id=self._agent))

    def end_turn(self) -> None:
        """Comes before the stored event that ends or retries it, which no recap may follow."""
        self._words = ""

    def recap(self) -> None:
        event = pb.Event(parent_call_id=self._agent, recap=True)
        if self._words:
            event.text_delta.text = self._words
        elif self._output:
            event.tool_output.text, event.tool_output.call_id = self._output, self._call_id
        else:
            return
        self._publish(event)
