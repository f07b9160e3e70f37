"""A tool with state is a class.

python examples/class_tool.py
"""

from outlast import Agent, Tool, ToolError


class StockCheck(Tool):
    name = "check_stock"
    description = "How many of an item are in the warehouse."
    on_crash = "retry"

    def __init__(self, stock: dict[str, int]) -> None:
        self.stock = stock

    def run(self, item: str) -> dict[str, int]:
        if item not in self.stock:
            # The model reads this, and can correct itself.
            raise ToolError(f"There is no '{item}'. The items are: {', '.join(self.stock)}.")
        return {item: self.stock[item]}


agent = Agent(name="warehouse", tools=[StockCheck({"bolts": 120, "nuts": 0, "washers": 48})])

if __name__ == "__main__":
    agent.run("How many washers do we have?", on_event=print)
