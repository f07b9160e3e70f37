"""The module that write_tests.py writes tests for. Amounts are in cents."""


def subtotal(prices: list[int]) -> int:
    return sum(prices)


def apply_discount(amount: int, percent: int) -> int:
    if not 0 <= percent <= 100:
        raise ValueError("percent must be from 0 to 100")
    return amount - amount * percent // 100


def add_tax(amount: int, percent: int) -> int:
    return amount + amount * percent // 100


def shipping(amount: int) -> int:
    return 0 if amount >= 5000 else 499
