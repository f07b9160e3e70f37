"""Print the first calls of smolagents' ToolCallingAgent, for the case on standard input."""

import json
import sys

from smolagents import ActionStep, OpenAIModel, Tool, ToolCallingAgent


class SchemaTool(Tool):
    output_type = "string"
    skip_forward_signature_validation = True

    def __init__(self, name, function):
        super().__init__()
        self.name, self.description = name, function["description"]
        required = function["parameters"].get("required", ())
        self.inputs = {
            key: {"type": "any", "description": ""}
            | schema
            | ({} if key in required else {"nullable": True})
            for key, schema in function["parameters"]["properties"].items()
        }

    def forward(self, *_, **__):
        return ""


question, functions, max_output_tokens = json.load(sys.stdin)
functions_by_name = {
    function["name"].replace(".", "_"): function for function in functions
}  # it refuses dots
model = OpenAIModel(
    "smollm2",
    api_base=f"{sys.argv[1]}/v1",
    client_kwargs={"timeout": None},
    temperature=0,
    max_tokens=max_output_tokens,
)
tools = [SchemaTool(name, function) for name, function in functions_by_name.items()]
agent = ToolCallingAgent(tools, model, verbosity_level=-1)
step = next(step for step in agent.run(question, stream=True) if isinstance(step, ActionStep))
calls = [call.function for call in step.model_output_message.tool_calls or ()]
parsed_calls = [
    (functions_by_name.get(c.name, {"name": c.name})["name"], c.arguments) for c in calls
]
print(json.dumps([call for call in parsed_calls if call[0] != "final_answer"]), flush=True)
