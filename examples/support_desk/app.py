"""A support backend for two shops. Customers chat, and the shop's staff approve refunds.

uvicorn --app-dir examples/support_desk --timeout-graceful-shutdown 1 app:app

Open http://localhost:8000, and ask for a refund of order 7. Kill the server at any point, and start
it again: the chat continues.
"""

import sqlite3
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from fastapi import FastAPI, Request
from fastapi.responses import FileResponse

from outlast import Agent, Context, ToolError, tool
from outlast.server import Caller, create_app


@dataclass(frozen=True)
class Account:
    id: str
    shop: str
    role: Literal["customer", "staff"]
    language: str = "English"


ACCOUNTS = {
    account.id: account
    for account in [
        Account("tea-customer-1", "tea", "customer"),
        Account("tea-customer-2", "tea", "customer", "German"),
        Account("tea-staff", "tea", "staff"),
        Account("bike-customer", "bike", "customer", "Spanish"),
        Account("bike-staff", "bike", "staff"),
    ]
}


def execute_sql(sql: str, *parameters: object) -> list[dict[str, Any]]:
    with closing(sqlite3.connect("orders.db", autocommit=True)) as database:
        database.row_factory = sqlite3.Row
        return [dict(row) for row in database.execute(sql, parameters)]


execute_sql("CREATE TABLE IF NOT EXISTS orders (number UNIQUE, shop, customer, item, refund_id)")
execute_sql("""INSERT OR IGNORE INTO orders VALUES
    (7, 'tea', 'tea-customer-1', 'teapot', NULL),
    (8, 'tea', 'tea-customer-2', 'kettle', NULL),
    (9, 'bike', 'bike-customer', 'saddle', NULL)""")


# The model chooses only a tool's arguments. Whose data it reads comes from `context.deps`.
@tool(enabled=lambda context: context.deps.role == "customer", on_crash="retry")
def list_my_orders(context: Context[Account]) -> list[dict[str, Any]]:
    """List the customer's orders."""
    return execute_sql("SELECT * FROM orders WHERE customer = ?", context.deps.id)


@tool(enabled=lambda context: context.deps.role == "staff", on_crash="retry")
def list_shop_orders(context: Context[Account]) -> list[dict[str, Any]]:
    """List the orders of all the shop's customers."""
    return execute_sql("SELECT * FROM orders WHERE shop = ?", context.deps.shop)


@tool(enabled=lambda context: context.deps.role == "customer", approval=True, on_crash="retry")
def refund(order: int, context: Context[Account]) -> str:
    """Refund one of the customer's orders."""
    # A retry after a crash has the same call_id, so it succeeds without a second refund.
    refunded_orders = execute_sql(
        """UPDATE orders SET refund_id = ?1
        WHERE number = ?2 AND customer = ?3 AND coalesce(refund_id, ?1) = ?1 RETURNING item""",
        context.call_id,
        order,
        context.deps.id,
    )
    if not refunded_orders:
        raise ToolError(f"Order {order} is not this customer's, or is already refunded.")
    return f"The {refunded_orders[0]['item']} is refunded."


def load_account(metadata: Mapping[str, Any]) -> Account:
    return ACCOUNTS[metadata["account"]]


def build_instructions(context: Context[Account]) -> str:
    account = context.deps
    return (
        f"You are the support agent of the {account.shop} shop, and talk to {account.id}, "
        f"whose role is {account.role}. Answer in {account.language}."
    )


support = Agent(
    "support",
    instructions=build_instructions,
    tools=[list_my_orders, list_shop_orders, refund],
    deps_factory=load_account,
)


def authenticate(request: Request) -> Caller | None:
    # This demo believes the cookie. Verify your own session or bearer token here.
    account = ACCOUNTS.get(request.cookies.get("account", ""))
    if not account:
        return None
    metadata = {"shop": account.shop, "account": account.id}
    if account.role == "staff":
        return Caller(metadata, scope=["shop"], name=account.id)
    return Caller(metadata, can_approve=False)


agents = create_app([support], authenticate=authenticate)
app = FastAPI(lifespan=agents.router.lifespan_context)
app.mount("/agents", agents)


@app.get("/")
def get_page() -> FileResponse:
    return FileResponse(Path(__file__).with_name("index.html"))


@app.get("/accounts")
def list_accounts() -> list[Account]:
    return list(ACCOUNTS.values())
