"""Reads the fields of a form that starts or steers a task."""

import hashlib
import json
import math

from starlette.requests import Request

from agent_service.frontends.console.pages import read_form
from agent_service.frontends.console.task.views import whole_number
from workcell.errors import InvalidArgumentError

MAX_COUNT = 2**31 - 1


class Form:
    def __init__(self, fields: dict[str, str]) -> None:
        self._fields = fields

    @classmethod
    async def of(cls, request: Request) -> "Form":
        return cls({name: str(value) for name, value in (await read_form(request)).items()})

    @property
    def request_id(self) -> str:
        """Each showing of a form has a `form_id`. So a second submit repeats the first request, and
        one with corrected fields is a new request."""
        if not self.text("form_id"):
            raise InvalidArgumentError("BAD_REQUEST", "The form has no form_id. Reload the page.")
        return hashlib.sha256(json.dumps(self._fields, sort_keys=True).encode()).hexdigest()

    def as_typed(self, name: str) -> str:
        """A browser may send any line break as CRLF."""
        return self._fields.get(name, "").replace("\r\n", "\n")

    def text(self, name: str) -> str:
        return self.as_typed(name).strip()

    def lines(self, name: str) -> list[str]:
        return [line.strip() for line in self.text(name).split("\n") if line.strip()]

    def count(self, name: str, what: str) -> int:
        """0 if the field is empty, which is how the API says "unset"."""
        if not self.text(name):
            return 0
        if not 1 <= (number := whole_number(self.text(name), what)) <= MAX_COUNT:
            raise InvalidArgumentError("BAD_REQUEST", f"{what} must be from 1 to {MAX_COUNT:,}.")
        return number

    def amount(self, name: str, what: str) -> float | None:
        if not self.text(name):
            return None
        try:
            amount = float(self.text(name))
        except ValueError:
            amount = math.nan
        if not 0 < amount < math.inf:
            raise InvalidArgumentError("BAD_REQUEST", f"{what} must be a number above 0.")
        return amount
