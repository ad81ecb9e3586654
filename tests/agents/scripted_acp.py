"""An ACP agent that does what each line of its prompt says, as `ACTION JSON`.

    scripted_acp.py [JSON that overrides its results, by method]

It keeps its sessions in ~/.scripted, and copies each message that it gets to its standard error.
"""

import json
import re
import subprocess
import sys
import time
import uuid
from pathlib import Path

OVERRIDES = json.loads(sys.argv[1]) if sys.argv[1:] else {}
SESSIONS = Path.home() / ".scripted"
CAPABILITIES = {"loadSession": True, "promptCapabilities": {"image": True}}


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def receive():
    line = sys.stdin.readline() or sys.exit()
    print(f"got {line}", end="", file=sys.stderr, flush=True)
    return json.loads(line)


def update(session, kind, /, **fields):
    params = {"sessionId": session, "update": {"sessionUpdate": kind, **fields}}
    send(method="session/update", params=params)


def say(session, text):
    update(session, "agent_message_chunk", content={"type": "text", "text": text})


def is_allowed(session, kind):
    call = {"toolCallId": str(uuid.uuid4())}
    update(session, "tool_call", **call, kind=kind, title="it", status="pending")
    kinds = ("allow_always", "allow_once", "reject_always", "reject_once")
    options = [{"optionId": one, "name": one, "kind": one} for one in kinds]
    params = {"sessionId": session, "toolCall": call, "options": options}
    send(id="asked", method="session/request_permission", params=params)
    return receive()["result"]["outcome"]["optionId"] == "allow_once"


def turn(session, prompt):
    with (SESSIONS / session).open("a") as history:
        history.write(prompt)
    reply = {"result": {"stopReason": "end_turn"}}
    if prompt.startswith("That action is not permitted"):
        say(session, "Then I only read.")
    for action, argument in re.findall(r"(DO-[A-Z]+) (.*)", prompt):
        value = json.loads(argument)
        if action == "DO-SAY":
            say(session, value)
        elif action == "DO-UPDATE":
            update(session, value.pop("is"), **value)
        elif action == "DO-ASK" and not is_allowed(session, value):
            break
        elif action == "DO-RUN":
            say(session, subprocess.check_output(value, shell=True, text=True))
        elif action == "DO-PRINT":
            print(value, flush=True)
        elif action == "DO-CALL":
            send(id="called", method=value, params={})
            say(session, str(receive()["error"]["code"]))
        elif action == "DO-WAIT":
            assert receive()["method"] == "session/cancel"
            update(session, "usage_update", used=1, size=9, cost=value)
            return {"result": {"stopReason": "cancelled"}}
        elif action == "DO-HANG":
            time.sleep(value)
        elif action == "DO-EXIT":
            sys.exit(value)
        elif action == "DO-REPLY":
            reply = value
    return reply


while True:
    message = receive()
    method, params = message.get("method"), message.get("params", {})
    reply = {"result": {}}
    if method == "initialize":
        reply = {"result": {"protocolVersion": 1, "agentCapabilities": CAPABILITIES}}
    elif method == "session/new":
        SESSIONS.mkdir(exist_ok=True)
        reply = {"result": {"sessionId": str(uuid.uuid4())}}
    elif method == "session/load" and not (SESSIONS / params["sessionId"]).exists():
        reply = {"error": {"code": -32002, "message": "Resource not found"}}
    elif method == "session/prompt":
        reply = turn(params["sessionId"], params["prompt"][0]["text"])
    override = OVERRIDES.get(method, {})
    if "id" in message:
        if "error" not in override and "result" in reply:
            override = {"result": reply["result"] | override}
        send(id=message["id"], **(override or reply))
    if method == "session/load" and "result" in reply:
        say(params["sessionId"], "An earlier answer.")  # after the response, as gemini does
