"""The scenarios' tools. Each execution is logged, and returns a receipt that no other one has."""

import secrets
import time

from outlast import Context, tool

from .effects import collect_receipts, read_effects, record_effect

_LATENCY_SECONDS = 0.003


def perform_operation(key: str, context: Context) -> str:
    receipt = f"receipt-{secrets.token_hex(6)}"
    time.sleep(_LATENCY_SECONDS)  # so that a call in doubt may or may not have had its effect
    record_effect("call", call_id=context.call_id, key=key, value=receipt)
    time.sleep(_LATENCY_SECONDS)
    return receipt


charge = tool(perform_operation, name="charge")
transfer = tool(perform_operation, name="transfer", on_crash="ask")
refund = tool(perform_operation, name="refund", approval=True)
fetch = tool(perform_operation, name="fetch", on_crash="retry")


@tool(on_crash="retry")
def find_receipt(key: str) -> str | None:
    """Return the receipt of an operation that has been performed."""
    run_id = key.partition("/")[0]
    return collect_receipts(read_effects(), run_id).get(key)


@tool(on_crash="retry", retries=1)
def fetch_unreliably(key: str, context: Context) -> str:
    """Fail on the first execution."""
    is_first = find_receipt.run(key) is None
    receipt = perform_operation(key, context)
    if is_first:
        raise ConnectionError(f"The first execution of {key} fails.")
    return receipt


OPERATIONS = [charge, transfer, refund, fetch, fetch_unreliably]
OPERATION_NAMES = {operation.name for operation in OPERATIONS}
IDEMPOTENT_NAMES = {fetch.name, fetch_unreliably.name, find_receipt.name}
