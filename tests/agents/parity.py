"""One repository with every kind of configuration, and a CLI run in it by hand and by cyberine."""

import json
import re
from pathlib import Path
from typing import NamedTuple

import tomlkit

from tests.agents.model.script import Rule

TASK = 'Mail me@example.test about "@types/node" and\n+@property in é\t$HOME `date` \\@x !ls'
_SERVER = {"command": "/usr/bin/python3", "args": ["tools/mcp_server.py"]}


def _described(name, mark, **more):
    fields = {"name": name, "description": f"MARK-{mark}", **more}
    return "---\n" + "".join(f"{key}: {text}\n" for key, text in fields.items()) + "---\nDo it.\n"


FILES = {
    "tools/mcp_server.py": Path(__file__).with_name("mcp_server.py").read_text(),
    "src/app.py": "pass\n",
    "AGENTS.md": "MARK-agents\n",
    "src/AGENTS.md": "MARK-nested-agents\n",
    ".agents/skills/shared/SKILL.md": _described("shared", "shared-skill"),
    # claude
    "CLAUDE.md": "MARK-claude\n@docs/imported.md\n@AGENTS.md\n",
    "docs/imported.md": "MARK-import\n",
    "src/CLAUDE.md": "MARK-nested-claude\n",
    ".claude/CLAUDE.md": "MARK-dot-claude\n",
    ".claude/rules/style.md": "MARK-claude-rule\n",
    ".claude/skills/brush/SKILL.md": _described("brush", "claude-skill"),
    ".claude/agents/keeper.md": _described("keeper", "claude-subagent"),
    ".mcp.json": json.dumps({"mcpServers": {"zoo": _SERVER}}),
    # codex
    ".codex/config.toml": tomlkit.dumps({"mcp_servers": {"zoo": _SERVER}}),
    ".codex/skills/comb/SKILL.md": _described("comb", "codex-skill"),
    ".codex/agents/keeper.toml": tomlkit.dumps(
        {"name": "keeper", "description": "MARK-codex-subagent", "developer_instructions": "Do it."}
    ),
    # opencode
    "opencode.json": json.dumps(
        {
            "instructions": ["docs/opencode.md"],
            "mcp": {"zoo": {"type": "local", "command": [_SERVER["command"], *_SERVER["args"]]}},
        }
    ),
    "docs/opencode.md": "MARK-opencode-instructions\n",
    ".opencode/skills/wash/SKILL.md": _described("wash", "opencode-skill"),
    ".opencode/agents/keeper.md": _described("keeper", "opencode-subagent", mode="subagent"),
    # gemini
    "GEMINI.md": "MARK-gemini\n@./docs/imported.md\n",
    "src/GEMINI.md": "MARK-nested-gemini\n",
    ".gemini/settings.json": json.dumps({"mcpServers": {"zoo": _SERVER}}),
    ".gemini/skills/dry/SKILL.md": _described("dry", "gemini-skill"),
    ".gemini/agents/keeper.md": _described("keeper", "gemini-subagent"),
}


class Seen(NamedTuple):
    """What reached the model."""

    marks: set[str]
    tools: set[str]


def _seen(requests):
    marks = {mark for one in requests for mark in re.findall(r"MARK-([a-z-]+)", one.body)}
    return Seen(marks, {tool for one in requests for tool in one.tools})


def by_hand_and_by_cyberine(project, lab, engine, by_hand, *calls):
    """Run `by_hand` in the checkout, then the engine. The model makes `calls` both times."""
    project.commit(FILES)
    project.configure(review=False)
    lab.script(Rule(read=["src/app.py"], run=["echo done > out.txt"], call=list(calls)))
    done = project.execute(*lab.prefix, *by_hand, stdin="Do the task.")
    assert done.returncode == 0, done.stdout + done.stderr
    project.git("clean", "--force", "-d")
    first = lab.requests()

    flags = (f"--fleet={engine}", "--check=test -s out.txt")
    done = lab.cyberine(project, "run", TASK, *flags)
    assert done.returncode == 0, done.stderr + project.cli("logs", code=None).stdout[-6000:]
    second = lab.requests()[len(first) :]
    assert any(TASK in request.prompt for request in second)
    assert project.git("diff", "--name-only", "main^1", "main") == "out.txt"
    return _seen(first), _seen(second)
