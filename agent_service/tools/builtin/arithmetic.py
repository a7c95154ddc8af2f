"""The `math` tool. It walks the syntax tree of an expression, and never runs it."""

import ast
import operator
from collections.abc import Callable
from decimal import Context, Decimal
from fractions import Fraction
from math import isfinite, log10
from typing import Annotated, Any

from pydantic import Field

from agent_service.tools.context import ToolContext
from agent_service.tools.tool import Effect, ToolError, tool

Number = Fraction | float
"""Exact, until a root or a very long power makes it a float."""

MAX_EXPRESSION_CHARS = 2000
MAX_DIGITS = 1000
SHOWN_DIGITS = 30
POWER_DIGITS = 100

_LIMIT = 10**MAX_DIGITS


def _power(base: Number, exponent: Number) -> Number:
    if not base and exponent < 0:
        raise ZeroDivisionError
    if isinstance(base, Fraction) and isinstance(exponent, Fraction) and exponent.denominator == 1:
        size = log10(max(abs(base.numerator), base.denominator))
        if not size or abs(exponent.numerator) <= MAX_DIGITS / size:
            return base**exponent.numerator
    if base < 0 and exponent % 1:
        raise ToolError("A negative number has no real fractional power.")
    # Exactly, it would take too long. This overflows at once instead.
    context = Context(POWER_DIGITS)
    result = float(
        context.power(*(context.divide(*n.as_integer_ratio()) for n in (base, exponent)))
    )
    if base and not result:
        raise OverflowError
    return result


_OPERATIONS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}


@tool(Effect.READS)
async def math(
    context: ToolContext, expression: Annotated[str, Field(max_length=MAX_EXPRESSION_CHARS)]
) -> str:
    """Work out an arithmetic expression: numbers, parentheses and + - * / // % **. It has no names
    or functions, so write a root as ** 0.5."""
    return calculate(expression)


def calculate(expression: str) -> str:
    source = " ".join(expression.split())
    try:
        value = _value(ast.parse(source, mode="eval").body, source.encode())
    except (SyntaxError, ValueError):
        raise ToolError("That is not an arithmetic expression, such as (1 + 2) * 3.") from None
    except (RecursionError, MemoryError):
        raise ToolError("The expression is nested too deeply. Work it out in parts.") from None
    except ZeroDivisionError:
        raise ToolError("Division by zero.") from None
    except ArithmeticError:
        raise ToolError("A number is too large, or too near to zero, to work with.") from None
    if isinstance(value, float):
        return f"{value:.15g}"
    if value.denominator == 1:
        return str(value)
    return f"{Context(SHOWN_DIGITS).divide(value.numerator, value.denominator):g}"


def _value(node: ast.expr, source: bytes) -> Number:
    match node:
        case ast.Constant(value=int() as value) if not isinstance(value, bool):
            pass
        case ast.Constant(value=float()):
            # From the digits as they were written, so that 0.1 + 0.2 is 0.3.
            written = Decimal(source[node.col_offset : node.end_col_offset].decode())
            if abs(written.adjusted()) > MAX_DIGITS:
                raise OverflowError
            return Fraction(written)
        case ast.UnaryOp(op, operand) if type(op) in _OPERATIONS:
            value = _OPERATIONS[type(op)](_value(operand, source))
        case ast.BinOp(left, op, right) if type(op) in _OPERATIONS:
            value = _OPERATIONS[type(op)](_value(left, source), _value(right, source))
        case _:
            part = source[node.col_offset : node.end_col_offset].decode()
            raise ToolError(
                f"{part[:80]!r} is not arithmetic. Use only numbers, parentheses and "
                "+ - * / // % **, with no names."
            )
    return _bounded(value)


def _bounded(value: Number) -> Number:
    if isinstance(value, float):
        if isfinite(value):
            return value
    elif max(abs(value.numerator), value.denominator) < _LIMIT:
        return Fraction(value)
    raise OverflowError
