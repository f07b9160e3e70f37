"""The typed scenario's ten tools, each with its own pydantic model, and its output type."""

from collections.abc import Callable
from datetime import date
from typing import Literal

from common import Workload, echo_sync
from pydantic import BaseModel, Field, create_model
from typed_values import ORDER, REPORT, TOOL_NAMES


class Address(BaseModel):
    street: str
    city: str
    postcode: str = Field(description="As printed on the label.")


class Item(BaseModel):
    sku: str
    quantity: int = Field(gt=0)
    price: float


class Order(BaseModel):
    customer: str
    priority: Literal["low", "normal", "high"]
    due: date
    address: Address
    items: list[Item]
    note: str | None


class Report(BaseModel):
    """What was done with the orders."""

    summary: str
    total: float
    items: list[Item]


def create_tool(name: str) -> Callable:
    order_type = create_model(name.title().replace("_", ""), __base__=Order)
    expected_order = order_type.model_validate(ORDER)

    async def handle_order(step: int, order: order_type) -> str:
        # A framework that passed a dict would have skipped the validation.
        assert order == expected_order, order
        return echo_sync(step, 0, 8)

    handle_order.__name__ = handle_order.__qualname__ = name
    handle_order.__doc__ = f"Apply the operation {name} to `order`, and return a receipt number."
    return handle_order


WORKLOAD = Workload([create_tool(name) for name in TOOL_NAMES], Report)
EXPECTED_OUTPUT = Report.model_validate(REPORT)
