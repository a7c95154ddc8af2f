"""Arithmetic, and nothing else."""

from contextlib import suppress
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent_service.tools.builtin.arithmetic import calculate
from agent_service.tools.tool import ToolError


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("0.1 + 0.2", "0.3"),
        (" 2 **\n100", "1267650600228229401496703205376"),
        ("1/3", "0.333333333333333333333333333333"),
        ("-7 // 2 + -7 % 2", "-3"),
        ("(2 ** 0.5) ** 2", "2"),
        ("2 ** -2", "0.25"),
        ("1_000.5e1", "10005"),
        ("1.0001 ** 100000", "22015.4560485522"),
        ("(-1) ** 10 ** 900", "1"),
    ],
)
def test_values(expression, value):
    assert calculate(expression) == value


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        ("1e999999999", "too large"),
        ("10**999 * 10**999", "too large"),
        ("0.5 ** 10**9", "too near to zero"),
        ("0 ** -0.5", "by zero"),
        ("5 % 0", "by zero"),
        ("(-8) ** 0.5", "no real"),
        ("2 ^ 3", "not arithmetic"),
        ("abs(-1)", "not arithmetic"),
        ("'a' * 9", "not arithmetic"),
        ("True + 1j", "not arithmetic"),
        ("", "not an arithmetic expression"),
        ("-" * 1999 + "1", "too deeply"),
    ],
    ids=lambda text: text[:20],
)
def test_refusals(expression, cause):
    with pytest.raises(ToolError, match=cause):
        calculate(expression)


@given(st.integers(), st.integers(), st.integers(min_value=1))
def test_whole_numbers_are_exact(a, b, c):
    assert Fraction(calculate(f"({a} - {b}) / {c} * {c} + {a} // {c}")) == a - b + a // c


@given(st.lists(st.sampled_from([*"+-*/%()9 .e\0é", "**", "99", "0.5", "0"])).map("".join))
def test_any_text_gives_a_number_or_a_tool_error(expression):
    with suppress(ToolError):
        assert Fraction(calculate(expression)).denominator > 0
