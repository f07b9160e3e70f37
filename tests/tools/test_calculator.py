import pytest

from outlast import ToolError
from outlast.tools import calculate


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("1234 * 5678", "7006652"),
        ("1,234 × 5,678 =", "7006652"),
        ("0.1 + 0.2", "0.3"),
        ("2^10 - 7 // 2 + 7 % 4", "1024"),
        ("-2 ** 2", "-4"),
        ("10 / 4", "2.5"),
        ("2 ** 100", "1267650600228229401496703205376"),
        ("math.sqrt(16) + log(e) + round(pi, 2)", "8.14"),
        ("max(1,234) + sum([1, 2, 3])", "240"),
        ("sum([1, 2, 3]) + 7%4 + 7% 4 + 7%-4", "11"),
        ("1234.56 - 1234.50", "0.06"),
        ("0.3 // 0.1", "3"),
        ("floor(4.35 * 100) + ceil(1.1 * 100) + floor(1 / 49 * 49)", "546"),
        ("1.1 ** 2 - 1.21", "0"),
        ("2 ** 64 / 2", "9223372036854775808"),
        ("6.022e23 * 2", "1.2044e+24"),
        ("round(1.0000001 ** 10 ** 7, 5)", "2.71828"),
        ("0.5 ** 10 ** 9 + 2 ** -1e9 + 8 ** (1 / 3)", "2"),
        ("factorial(20) // comb(5, 2)", "243290200817664000"),
    ],
)
def test_expression_is_evaluated_exactly(expression, expected):
    assert calculate(expression) == expected


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("9**9**9", "more than 4,000 digits"),
        ("factorial(10**9)", "more than 4,000 digits"),
        ("comb(10**9, 10**8)", "more than 4,000 digits"),
        ("round(1, -10**9)", "more than 4,000 digits"),
        ("10**3999 * 10**3999", "more than 4,000 digits"),
        ("1e308 * 10", "too large"),
        ("1e999", "too large"),
        ("1 / 0", "division by zero"),
        ("1.5 % 0", "division by zero"),
        ("200 * 15% - 3", "percentage"),
        ("200 * 15%", "percentage"),
        ("max(1,500, 2,000)", "Is 1,500 one number"),
        ("sqrt(-1)", "can't be worked out"),
        ("(-8) ** 0.5", "not a real number"),
        ("__import__('os').getpid()", "not arithmetic"),
        ("(1).__class__", "not arithmetic"),
        ("'a' * 10", "not arithmetic"),
        ("1,5 + 2", "not arithmetic"),
        ("1 +", "can't be read"),
        ("", "can't be read"),
        ("-" * 9000 + "1", "too many parts"),
        ("1+" * 9000 + "1", "over 10,000 characters"),
    ],
    ids=lambda text: text[:20],
)
def test_invalid_or_oversized_expression_is_rejected(expression, message):
    with pytest.raises(ToolError, match=message):
        calculate(expression)
