"""Cursor's CLI. Written from its documentation, and never run."""

from cyberined.engines.acp import AcpCli
from cyberined.engines.cli_engine import at_any_depth


class Cursor(AcpCli):
    program = "cursor-agent"
    acp_arguments = ("acp",)
    key_variables = ("CURSOR_API_KEY", "CURSOR_AUTH_TOKEN")
    state = (".cursor", ".config/cursor")
    state_variables = (("CURSOR_CONFIG_DIR", ""), ("XDG_CONFIG_HOME", "cursor"))
    logins = ("auth.json",)
    history = ("acp-sessions", "chats", "projects", "worktrees", "extensions")
    user_files = ("mcp.json",)
    endpoint_variables = "CURSOR_API_ENDPOINT"
    project_files = at_any_depth(
        "AGENTS.md", "CLAUDE.md", ".cursorrules", ".cursorignore", ".cursor/", ".agents/"
    )
    login_hint = "run `cursor-agent login`, or set CURSOR_API_KEY"
    probes_login = False
