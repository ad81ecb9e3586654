"""An MCP server on standard input and output, with one tool. It needs no package."""

import json
import sys

TOOL = {"name": "feed", "description": "MARK-mcp-tool", "inputSchema": {"type": "object"}}

if __name__ == "__main__":
    for line in sys.stdin:
        message = json.loads(line)
        results = {
            "initialize": {
                "protocolVersion": (message.get("params") or {}).get("protocolVersion"),
                "capabilities": {"tools": {}},
                "serverInfo": {"name": "zoo", "version": "1"},
            },
            "tools/list": {"tools": [TOOL]},
            "tools/call": {"content": [{"type": "text", "text": "MARK-mcp-result"}]},
        }
        if "id" in message:
            result = results.get(message.get("method"), {})
            print(json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result}), flush=True)
