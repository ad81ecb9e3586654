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


def sample() -> dict[str, Any]:
    return tomllib.loads(files("cyberined.cli.demo").joinpath("sample.toml").read_text("utf-8"))


def write_files(directory: Path, contents: dict[str, str]) -> None:
    for name, text in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text, encoding="utf-8")


def _play(name: str, role: str, prompt: str) -> str:
    # Earlier tasks are in the prompt too, further down, as the subjects of commits.
    scenes = [one for one in sample()["scenes"].values() if one["task"] in prompt]
    scene = min(scenes, key=lambda one: prompt.index(one["task"]))
    if role == "plan":
        return json.dumps(scene["plan"])
    if role == "review":
        return f"{scene['review']}\nVERDICT: approve"
    if role == "judge":
        candidates = prompt.split("\n## Candidate ")[1:]
        winner = next(text[0] for text in candidates if scene["judge_looks_for"] in text)
        return json.dumps({**scene["judgement"], "winner": winner})
    part = os.environ.get("CYBERINE_CHUNK") or ("synthesis" if role == "synthesize" else name)
    if "question" in scene:
        part = f"turn-{os.environ['CYBERINE_TURN']}"
        if part == "turn-1":
            return f"QUESTION: {scene['question']}"
    for path, text in scene["edits"][part].items():
        print(f"write {path}", file=sys.stderr, flush=True)
        time.sleep(_THINKING_SECONDS)
        write_files(Path(), {path: text})
    return f"I wrote {' and '.join(scene['edits'][part])}.\nSTATUS: done"


if __name__ == "__main__":
    print(_play(sys.argv[1], os.environ["CYBERINE_ROLE"], sys.stdin.read()))
