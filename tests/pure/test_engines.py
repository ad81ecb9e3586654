"""Rules that the engines share, and that need no CLI."""

import json
import os
from pathlib import Path

import pytest

from cyberined.engines.base import EngineError
from cyberined.engines.copilot import Copilot
from cyberined.engines.settings_files import merged
from cyberined.engines.transcript import Turn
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


@pytest.fixture
def environment(tmp_path):
    keys = {"OPENAI_API_KEY": "x", "OLLAMA_API_KEY": "ollama", "GROQ_API_KEY": "Zq81-44ab-c0de"}
    with Log(Path(os.devnull), Secrets()) as log:
        yield LocalEnvironment(tmp_path, tmp_path, {"HOME": str(tmp_path)}, keys, log, 1)


def test_an_error_hides_a_key_but_not_the_word_that_a_local_server_takes_for_one(environment):
    transcript = Copilot.transcript(Turn("cli", "", environment))

    error = transcript.failure("exit 1: ollama got Zq81-44ab-c0de")

    assert str(error) == "cli: exit 1: ollama got [redacted]; see the job's log"


def test_copilots_events_count_once_and_only_when_their_line_is_whole(environment, tmp_path):
    transcript = Copilot.transcript(Turn("copilot", "", environment))
    transcript.session_id = "s"
    transcript.on_prompt()
    (events := tmp_path / ".copilot/session-state/s/events.jsonl").parent.mkdir(parents=True)
    used = json.dumps({"type": "session.usage_record", "data": {"usage": {"inputTokens": 7}}})
    failed = json.dumps({"type": "session.error", "data": {"statusCode": 429}})

    for text in (f"{used}\n{used[:20]}", f"{used}\n{used}\n{failed}\n"):
        events.write_text(text)
        transcript.on_result({})

    assert environment.usage.input_tokens == 14
    with pytest.raises(EngineError, match="HTTP 429"):
        transcript.finish(0)
