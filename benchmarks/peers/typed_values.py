"""What the scripted model sends in the typed scenario, and the client expects."""

VERBS = ("create", "update", "cancel", "price", "hold", "pack", "ship", "track", "bill", "refund")
TOOL_NAMES = [f"{verb}_order" for verb in VERBS]
ITEMS = [{"sku": f"SKU-{index}", "quantity": index + 1, "price": 9.5} for index in range(3)]
ORDER = {
    "customer": "C-1042",
    "priority": "high",
    "due": "2027-03-01",
    "address": {"street": "12 Mill Lane", "city": "Leeds", "postcode": "LS1 4DY"},
    "items": ITEMS,
    "note": None,
}
REPORT = {"summary": "All orders were handled.", "total": 57.0, "items": ITEMS}
