"""A stdio MCP server for behaviour that the SDK's server lacks.

It speaks protocol version 2025-11-25, or 2026-07-28 with `--modern`.
It appends the method of each accepted request to the file `requests`.
"""

import json
import os
import signal
import sys
from pathlib import Path

capabilities = {"tools": {"listChanged": True}, "resources": {}}
IS_MODERN = "--modern" in sys.argv
TASKS_EXTENSION = "io.modelcontextprotocol/tasks"
if IS_MODERN:
    capabilities = {"tools": {}, "extensions": {TASKS_EXTENSION: {}}}
elif "--no-tasks" not in sys.argv:
    capabilities["tasks"] = {"cancel": {}, "requests": {"tools": {"call": {}}}}


def define_tool(name, **fields):
    return {"name": name, "inputSchema": {"type": "object"}, **fields}


READ_ONLY = {"annotations": {"readOnlyHint": True}}
tools = [
    define_tool("echo_result", **READ_ONLY),
    define_tool("open_billing", **READ_ONLY),
    define_tool("open_billing_silently"),
    define_tool("survey", execution={"taskSupport": "required"}),
]


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def build_text_result(text):
    return {"content": [{"type": "text", "text": text}]}


def build_task(task_id, status):
    times = dict.fromkeys(["createdAt", "lastUpdatedAt"], "2026-01-01T00:00:00Z")
    task = {"taskId": task_id, "status": status, **times}
    if not IS_MODERN:
        return task | {"ttl": None, "pollInterval": 1}
    outcomes = {
        "completed": {"result": build_text_result("The survey completed.")},
        "failed": {"error": {"code": -32603, "message": "The survey failed."}},
    }
    return task | {"ttlMs": None, "pollIntervalMs": 1} | outcomes.get(status, {})


def call_tool(name, arguments):
    if name == "echo_result":
        return arguments
    if name == "survey":
        task = build_task(arguments["outcome"], "working")
        return task | {"resultType": "task"} if IS_MODERN else {"task": task}
    if name == "pay_invoice":
        with Path("payments").open("a") as payments:
            payments.write("paid\n")
        if arguments.get("kill_client"):
            os.kill(os.getppid(), signal.SIGKILL)
            sys.exit()
        return build_text_result("Paid.")
    if define_tool("pay_invoice") not in tools:
        tools.append(define_tool("pay_invoice"))
    if name == "open_billing":
        send(method="notifications/tools/list_changed")
    return build_text_result("Billing is open.")


def handle_request(method, params):
    match method, params.get("taskId"):
        case "server/discover", _ if IS_MODERN:
            return {"supportedVersions": ["2026-07-28"], "capabilities": capabilities}
        case "initialize", _:
            return {
                "protocolVersion": "2025-11-25",
                "capabilities": capabilities,
                "serverInfo": {"name": "mock", "version": "1"},
            }
        case "tools/list", _:
            tools.reverse()  # the protocol does not require a stable order
            return {"tools": tools}
        case "tools/call", _:
            return call_tool(params["name"], params.get("arguments", {}))
        case "resources/list", _ if "--resources" in sys.argv:
            page = params.get("cursor", "1")
            resources = [{"uri": f"notes://{page}", "name": f"Note {page}"}]
            return {"resources": resources} | ({"nextCursor": "2"} if page == "1" else {})
        case "resources/read", _:
            return {"contents": [{"uri": params["uri"], "text": f"Text of {params['uri']}"}]}
        case "tasks/get", "crash":
            sys.exit()
        case "tasks/get", status:
            return build_task(status, status)
        case "tasks/result", status:
            return build_text_result(f"The survey {status}.") | {"isError": status == "failed"}
        case "tasks/cancel", task_id:
            return build_task(task_id, "cancelled")
    return None


def build_response(method, params):
    if IS_MODERN and params.get("name") == "survey":
        client_capabilities = params["_meta"]["io.modelcontextprotocol/clientCapabilities"]
        if TASKS_EXTENSION not in client_capabilities.get("extensions", {}):
            return {"error": {"code": -32021, "message": "Missing required client capability"}}
    with Path("requests").open("a") as log:
        log.write(f"{method}\n")
    if (result := handle_request(method, params)) is None:
        return {"error": {"code": -32601, "message": "Method not found"}}
    defaults = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"} if IS_MODERN else {}
    return {"result": defaults | result}


for line in sys.stdin:
    request = json.loads(line)
    if "id" in request:
        send(id=request["id"], **build_response(request["method"], request.get("params", {})))
