"""An MCP server with one harmless tool. It speaks JSON-RPC on standard input and output, a message a line."""

import json
import sys

TOOL = {
    "name": "tide",
    "description": "Gives the time of high tide in a harbour.",
    "inputSchema": {"type": "object", "properties": {"harbour": {"type": "string"}}, "required": ["harbour"]},
    "annotations": {"readOnlyHint": True, "openWorldHint": False},
}
METHODS = {
    "initialize": lambda given: {
        "protocolVersion": given["protocolVersion"],
        "capabilities": {"tools": {}},
        "serverInfo": {"name": "almanac", "version": "1"},
    },
    "ping": lambda given: {},
    "tools/list": lambda given: {"tools": [TOOL]},
    "tools/call": lambda given: {
        "content": [
            {
                "type": "text",
                "text": f"High tide in {given['arguments']['harbour']} is at nineteen past four.",
            }
        ]
    },
}

for message in map(json.loads, sys.stdin):
    if "id" not in message:
        continue  # a notification gets no answer
    if method := METHODS.get(message["method"]):
        answer = {"result": method(message.get("params"))}
    else:
        answer = {"error": {"code": -32601, "message": "There is no such method."}}
    print(json.dumps({"jsonrpc": "2.0", "id": message["id"], **answer}), flush=True)
