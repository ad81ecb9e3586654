"""A scripted stand-in for an agent: it plays back `sample.toml`, and understands nothing.

python -m cyberined.cli.demo.scripted_agent NAME < PROMPT
"""

import json
import os
import sys
import time
import tomllib
from importlib.resources import files
from pathlib import Path
from typing import Any

_THINKING_SECONDS = 0.6
_READING_SECONDS = 3
_NO_SCRIPT = "I am a stand-in, and have no script for this. "
_ANY_TASK: dict[str, Any] = {
    "plan": {
        "chunks": [{"id": "all", "title": "The task", "prompt": "Do it.", "ownsFiles": ["**"]}]
    },
    "order": [],
    "review": f"{_NO_SCRIPT}I approve of anything.",
    "verdict": "approve",
    "judge_looks_for": "",
    "judgement": dict.fromkeys(("consensus", "disagreement", "unique", "blind_spots"), _NO_SCRIPT),
    "edits": {},
    "minutes": 0,
}


def sample() -> dict[str, Any]:
    return tomllib.loads(files("cyberined.cli.demo").joinpath("sample.toml").read_text("utf-8"))


def write_files(directory: Path, contents: dict[str, str]) -> None:
    for name, text in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text, encoding="utf-8")


def _play(name: str, role: str, prompt: str) -> str:
    known = (*sample()["scenes"].values(), *sample()["extras"].values())
    run = os.environ["CYBERINE_RUN"]
    names = (run, run.rpartition("-")[0])  # the id of a backlog's item ends in a hash
    found = (one for name in names for one in known if name in one["runs"])
    scene = _ANY_TASK | next(found, {})
    if role == "order":
        return json.dumps({"items": scene["order"]})
    if role == "plan":
        return json.dumps(scene["plan"])
    if role == "review":
        return f"{scene['review']}\nVERDICT: {scene['verdict']}"
    if role == "judge":
        candidates = prompt.split("\n## Candidate ")[1:]
        fitting = [text for text in candidates if scene["judge_looks_for"] in text]
        return json.dumps({**scene["judgement"], "winner": (fitting or candidates)[0][0]})
    if "says" in scene:
        return str(scene["says"])
    turn = os.environ["CYBERINE_TURN"]
    if "question" in scene and turn == "1":
        return f"QUESTION: {scene['question']}"
    part = os.environ.get("CYBERINE_CHUNK") or ("synthesis" if role == "synthesize" else name)
    edits = scene["edits"].get(part if turn == "1" and role != "fix" else f"turn-{turn}")
    for step in range(scene["minutes"] * 60 // _READING_SECONDS):
        print(f"read part {step + 1} of the code", file=sys.stderr, flush=True)
        time.sleep(_READING_SECONDS)
    note = {f"notes/{run}.md": f"{name} was here, in turn {turn}.\n"}
    return _write(edits) if edits else _write(note, _NO_SCRIPT)


def _write(edits: dict[str, str], remark: str = "") -> str:
    for path, text in edits.items():
        print(f"write {path}", file=sys.stderr, flush=True)
        time.sleep(_THINKING_SECONDS)
        write_files(Path(), {path: text})
    return f"{remark}I wrote {' and '.join(edits)}.\nSTATUS: done"


if __name__ == "__main__":
    print(_play(sys.argv[1], os.environ["CYBERINE_ROLE"], sys.stdin.read()))
