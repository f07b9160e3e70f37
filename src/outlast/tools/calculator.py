"""The `calculate` tool. It evaluates a syntax tree and never calls `eval`.

Decimals and quotients are fractions, since in floats 1234.56 - 1234.5 is 0.0599999999999454.
"""

import ast
import math
import operator
import re
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any

from outlast.core.errors import ToolError
from outlast.core.tool import tool

MAX_LENGTH = 10_000
MAX_DIGITS = 4_000

_TOO_LARGE_MESSAGE = (
    f"The result would have more than {MAX_DIGITS:,} digits. Work with its logarithm."
)
_SYMBOL_TRANSLATION = str.maketrans({"^": "**", "×": "*", "·": "*", "÷": "/", "−": "-", "π": "pi"})
_GROUPED_NUMBER = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:,\d{3})+(?![\d,])")
_PERCENTAGE = re.compile(r"\d%(?! ?[\w.(]|[-+]\S)")  # 10% + 5 would be a remainder


def _check_digit_limit(digits: float) -> None:
    if digits > MAX_DIGITS:
        raise ToolError(_TOO_LARGE_MESSAGE)


def _estimate_digits(number: int | Fraction) -> float:
    return max(number.numerator.bit_length(), number.denominator.bit_length()) * math.log10(2)


def _divide(dividend: Any, divisor: Any) -> Any:
    return (Fraction(dividend) if isinstance(dividend, int) else dividend) / divisor


def _power(base: Any, exponent: Any) -> Any:
    if abs(base) > 1 and exponent > 0:
        _check_digit_limit(exponent * math.log10(abs(base)))
    if isinstance(exponent, Fraction):
        exponent = float(exponent)
    if isinstance(base, Fraction) and abs(exponent) * _estimate_digits(base) > MAX_DIGITS:
        base = float(base)
    return base**exponent


def _count_permutations(n: int, k: int | None = None) -> int:
    k = n if k is None else k
    if 0 < k <= n:
        _check_digit_limit(k * math.log10(n) / 2)  # A lower bound is sufficient.
    return math.perm(n, k)


def _count_combinations(n: int, k: int) -> int:
    if 0 < k < n:
        smaller_k = min(k, n - k)
        _check_digit_limit(smaller_k * (math.log10(n) - math.log10(smaller_k)))
    return math.comb(n, k)


def _round(number: Any, digits: int | None = None) -> Any:
    _check_digit_limit(abs(digits or 0))
    return round(number, digits)


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: _divide,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}
_CONSTANTS = {"pi": math.pi, "e": math.e, "tau": math.tau}
_MATH_FUNCTION_NAMES = """acos acosh asin asinh atan atan2 atanh cbrt ceil cos cosh degrees erf
    exp fabs floor fmod gamma gcd hypot isqrt lcm log log10 log2 radians sin sinh sqrt tan tanh
    trunc"""
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(math, name) for name in _MATH_FUNCTION_NAMES.split()},
    "abs": abs,
    "comb": _count_combinations,
    "factorial": lambda n: _count_permutations(n),
    "ln": math.log,
    "max": lambda *numbers: max(numbers),
    "min": lambda *numbers: min(numbers),
    "perm": _count_permutations,
    "pow": _power,
    "round": _round,
    "sum": lambda *numbers: sum(numbers),
}


def _evaluate_node(node: ast.expr) -> Any:
    match node:
        case ast.Constant(value=value) if type(value) in (int, float):
            result = Fraction(Decimal(repr(value))) if type(value) is float else value
        case ast.Name(id=name) if name in _CONSTANTS:
            result = _CONSTANTS[name]
        case ast.UnaryOp() if type(node.op) in _OPERATORS:
            result = _OPERATORS[type(node.op)](_evaluate_node(node.operand))
        case ast.BinOp() if type(node.op) in _OPERATORS:
            result = _OPERATORS[type(node.op)](
                _evaluate_node(node.left), _evaluate_node(node.right)
            )
        case ast.Call(func=ast.Name(id=name), keywords=[]) if name in _FUNCTIONS:
            is_list = name in ("max", "min", "sum") and len(node.args) == 1
            items = getattr(node.args[0], "elts", node.args) if is_list else node.args
            result = _FUNCTIONS[name](*map(_evaluate_node, items))
        case _:
            raise ToolError(
                f"`{ast.unparse(node)[:80]}` is not arithmetic. Use numbers, + - * / // % **, "
                f"pi, e and these functions: {', '.join(sorted(_FUNCTIONS))}."
            )
    return _validate_result(result)


def _validate_result(result: Any) -> Any:
    if isinstance(result, complex):
        raise ToolError("The result is not a real number.")
    if isinstance(result, int):
        _check_digit_limit(_estimate_digits(result) - 1)
    elif not math.isfinite(result):
        raise OverflowError
    elif isinstance(result, Fraction) and _estimate_digits(result) > MAX_DIGITS:
        return float(result)
    return result


def _normalize_expression(expression: str) -> str:
    """Convert `expression` to Python syntax. Raise ToolError if Python would misinterpret it."""
    source = " ".join(
        expression.translate(_SYMBOL_TRANSLATION).replace("math.", "").split()
    ).rstrip("= ")
    if _PERCENTAGE.search(source):
        raise ToolError("% gives a remainder. Write a percentage as a decimal: 15% is 0.15.")
    # In a function call, commas separate the arguments.
    if not re.search(r"\w ?\(", source):
        return _GROUPED_NUMBER.sub(lambda number: number[0].replace(",", ""), source)
    for arguments in re.split(r"[()]", source):
        if ", " in arguments and (number := _GROUPED_NUMBER.search(arguments.replace(", ", " "))):
            raise ToolError(f"Is {number[0]} one number? Drop its commas, or space them all.")
    return source


def _format_result(result: Any) -> str:
    is_integer = isinstance(result, Fraction) and result.denominator == 1 and abs(result) < 10**21
    # Fifteen digits hide floating-point rounding errors, as in sqrt(2) ** 2.
    return str(result) if isinstance(result, int) or is_integer else f"{float(result):.15g}"


@tool(on_crash="retry")
def calculate(expression: str) -> str:
    """Work out an arithmetic expression exactly.

    Args:
        expression: Such as (2 + 3) * sqrt(16) / 7.
    """
    if len(expression) > MAX_LENGTH:
        raise ToolError(f"The expression has over {MAX_LENGTH:,} characters. Split it up.")
    try:
        return _format_result(
            _evaluate_node(ast.parse(_normalize_expression(expression), mode="eval").body)
        )
    except SyntaxError as error:
        raise ToolError(f"The expression can't be read: {error.msg}.") from None
    except RecursionError, MemoryError:
        raise ToolError("The expression has too many parts. Split it up.") from None
    except OverflowError:
        raise ToolError("A number is too large. Work with its logarithm.") from None
    except ZeroDivisionError:
        raise ToolError("That can't be worked out: division by zero.") from None
    except (ArithmeticError, TypeError, ValueError) as error:
        raise ToolError(f"That can't be worked out: {error}.") from None
