"""A hook that answers Claude Code's permission requests, for a job that has no sandbox.

    python -I claude_permissions.py WORKTREE [DIRECTORY ...]

It approves all but what could change files outside those directories. claude applies its deny
rules before it asks. This runs once for each request, so it imports only the standard library.
"""

import json
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

# A word that may name a path elsewhere, or a removal of something that is known only as it runs.
_LEAVES_DIRECTORY = re.compile(
    r"""(?:^|[\s"'=<>])(?:~|/(?!dev/null)|\$\{?HOME)|(?:^|[\s"'=<>/])\.\.(?![\w.])"""
    r"""|\bcd\b(?! +[\w."'])|(?:\b(?:cd|rm|rmdir|tee|cp|mv)\b[^\n;&|]*|> *"?)[$`]"""
)
_ARTIFACTS = re.compile(r"\$CYBERINE_ARTIFACTS\b|\$\{CYBERINE_ARTIFACTS\}")


def answer(refusal: str = "") -> str:
    """Return the hook's output, which approves the request unless a reason against it is given."""
    decision = {"behavior": "deny", "message": refusal} if refusal else {"behavior": "allow"}
    output = {"hookEventName": "PermissionRequest", "decision": decision}
    return json.dumps({"hookSpecificOutput": output})


def why_refused(request: Mapping[str, Any], directories: Sequence[Path]) -> str:
    tool, arguments, cwd = request["tool_name"], request["tool_input"], Path(request["cwd"])

    def is_inside(path: Path) -> bool:
        return any(path.resolve().is_relative_to(one.resolve()) for one in directories)

    if tool in ("Edit", "MultiEdit", "Write", "NotebookEdit"):
        path = cwd / Path(arguments.get("file_path") or arguments["notebook_path"]).expanduser()
        if not is_inside(path):
            return f"Files can be written only in {' and '.join(map(str, directories))}."
    elif tool in ("Bash", "Monitor", "PowerShell"):
        # Commands are allowed by a rule, so this one writes a protected file or removes a lot.
        command = _ARTIFACTS.sub(".", arguments.get("command", ""))
        for directory in directories:
            command = re.sub(rf"{re.escape(str(directory))}(?![\w.-])", ".", command)
        if not is_inside(cwd) or _LEAVES_DIRECTORY.search(command):
            return (
                "Nobody is here to approve this command, which may reach outside the worktree. "
                "Spell out paths relative to the worktree, or use the Write tool."
            )
    return ""


if __name__ == "__main__":
    sys.stdout.write(answer(why_refused(json.load(sys.stdin), [*map(Path, sys.argv[1:])])))
