"""Rules that the engines share, and that need no CLI."""

import os
from pathlib import Path

from cyberined.engines.settings_files import merged
from cyberined.engines.transcript import Transcript, Turn
from cyberined.redaction import Secrets
from cyberined.system.log import Log
from cyberined.workspace.environment import LocalEnvironment


def test_no_name_in_a_clis_settings_is_special():
    users = {"mcp": {"services": {"env": {"A": "1"}}}, "check": 1, "check_files": 1, "deny": ["a"]}
    projects = {"mcp": {"services": {"env": {"B": "2"}}}, "check": 2, "deny": ["b"]}

    assert merged(users, projects) == users | projects | {
        "mcp": {"services": {"env": {"A": "1", "B": "2"}}}
    }
    assert merged(users, projects, added_up="deny")["deny"] == ["a", "b"]


def test_an_error_hides_a_key_but_not_the_word_that_a_local_server_takes_for_one(tmp_path):
    class Silent(Transcript):
        def on_stdout(self, line):
            pass

    keys = {"OPENAI_API_KEY": "x", "OLLAMA_API_KEY": "ollama", "GROQ_API_KEY": "Zq81-44ab-c0de"}
    with Log(Path(os.devnull), Secrets()) as log:
        environment = LocalEnvironment(tmp_path, tmp_path, {}, keys, log, 1)

        error = Silent(Turn("cli", "", environment)).failure("exit 1: ollama got Zq81-44ab-c0de")

    assert str(error) == "cli: exit 1: ollama got [redacted]; see the job's log"
