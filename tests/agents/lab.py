"""The real agent CLIs, cut off from every network but a loopback with a scripted model on it."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.agents.model.script import Request, Rule

_HERE = Path(__file__).parent
PINNED = {
    **{
        name: _HERE / "node_modules/.bin" / name
        for name in ("claude", "codex", "opencode", "gemini", "reasonix")
    },
    "aider": _HERE / "aider-venv/bin/aider",
}
KEYS = {
    "ANTHROPIC_API_KEY": "dummy-anthropic-key",
    "DEEPSEEK_API_KEY": "dummy-deepseek-key",
    "GEMINI_API_KEY": "dummy-gemini-key",
    "OPENAI_API_KEY": "dummy-openai-key",
}
REASONIX_KEY = "dummy-reasonix-key"
HAS_NO_ROUTE = '[ "$(cat /proc/net/route /proc/net/ipv6_route 2>/dev/null | grep -cv " lo$")" = 1 ]'
"""A shell test that passes only if it finds the heading of the routes, and none but loopback's."""

_CATALOGUE = {
    "deepseek": {
        "id": "deepseek",
        "name": "DeepSeek",
        "env": ["DEEPSEEK_API_KEY"],
        "npm": "@ai-sdk/openai-compatible",
        "models": {
            "deepseek-flash": {
                "id": "deepseek-flash",
                "name": "The scripted model",
                "release_date": "2026-01-01",
                **dict.fromkeys(("attachment", "temperature", "tool_call"), True),
                "reasoning": False,
                "modalities": {"input": ["text", "image"], "output": ["text"]},
                "cost": {"input": 1, "output": 2},
                "limit": {"context": 1_000_000, "output": 8000},
            }
        },
    }
}
"""The models that opencode knows. Its own list of thousands takes two seconds of each start."""
_FOR_SHORT_RUNS = {
    "aider": f"PYTHONPATH={shlex.quote(str(_HERE / 'aider_site'))} OPENBLAS_NUM_THREADS=1",
    "gemini": "NODE_OPTIONS=--max-semi-space-size=64 GLIBC_TUNABLES=glibc.malloc.hugetlb=1",
    "opencode": "BUN_JSC_useFTLJIT=0 BUN_JSC_thresholdForJITAfterWarmUp=2000 "
    "BUN_JSC_thresholdForOptimizeAfterWarmUp=10000 BUN_JSC_thresholdForOptimizeSoon=10000 "
    "BUN_JSC_numberOfGCMarkers=1 BUN_JSC_largeHeapSize=400000000",
}
"""With these, a CLI's runtime compiles less and collects garbage less often."""

_IS_ROOT = os.geteuid() == 0
# A user keeps their own id, by which some CLIs name their lock directories in /tmp.
_UNSHARE = ["unshare", "--net", *([] if _IS_ROOT else ["--map-current-user", "--keep-caps"])]
_ENTER = ["--net", *([] if _IS_ROOT else ["--user", "--preserve-credentials"])]


@dataclass(frozen=True)
class Lab:
    home: Path
    url: str
    """The model. A provider of the `api:` engine finds it at `{url}/api/v1`."""
    pid: int
    """The model's process, which has the lab's network."""

    @property
    def prefix(self) -> list[str]:
        """Put before a command, runs it in the lab's network. The programs in `bin` need none."""
        return [str(shutil.which("nsenter")), f"--target={self.pid}", *_ENTER]

    def cyberine(self, project, *arguments, **how):
        """Run a command of the project's in the lab's network, whatever its exit code."""
        return project.cli(*arguments, code=None, joins=self.pid, **how)

    @property
    def bin(self) -> Path:
        return self.home / ".lab/bin"

    @property
    def env(self) -> dict[str, str]:
        """A whole environment, dummy keys included."""
        deepseek = {"options": {"baseURL": f"{self.url}/opencode/v1"}}
        return {
            **KEYS,
            "HOME": str(self.home),
            "PATH": f"{self.bin}:/usr/bin:/bin",
            "LANG": "C.UTF-8",
            # codex will not install its helpers in a HOME that lies within the temporary directory.
            "TMPDIR": str(self.home / ".lab/tmp"),
            "AWS_EC2_METADATA_DISABLED": "true",
            "METADATA_SERVER_DETECTION": "none",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "GOOGLE_GEMINI_BASE_URL": self.url,
            "GEMINI_MODEL": "gemini-2.5-pro",
            "GEMINI_CLI_NO_RELAUNCH": "true",  # saves a second on each start
            "OPENCODE_CONFIG_CONTENT": json.dumps({"provider": {"deepseek": deepseek}}),
            "OPENCODE_DISABLE_MODELS_FETCH": "1",
            "OPENCODE_MODELS_PATH": str(self.home / ".lab/models.json"),
            "OPENAI_API_BASE": f"{self.url}/aider/v1",
            "AIDER_EDIT_FORMAT": "whole",
            "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        }

    def use_own_catalogue(self) -> None:
        """Let opencode know the providers, models and prices that it ships with."""
        (self.home / ".lab/models.json").unlink()

    def script(self, *rules: Rule) -> None:
        """Replace the model's rules. The first that matches a request wins."""
        self.put(".lab/rules.json", json.dumps([vars(rule) for rule in rules]))

    def requests(self) -> list[Request]:
        lines = (self.home / ".lab/requests.jsonl").read_bytes().splitlines()
        return [Request(**json.loads(line)) for line in lines]

    def put(self, name: str, text: str) -> Path:
        """Write a file below HOME."""
        path = self.home / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
        return path


@contextmanager
def open_lab(home: Path, *programs: str) -> Iterator[Lab]:
    """Set up `home` for these CLIs and start the model, or skip the test with the reason."""
    _skip_unless_possible(programs)
    (home / ".lab/tmp").mkdir(parents=True)
    rules, requests = home / ".lab/rules.json", home / ".lab/requests.jsonl"
    requests.touch()
    with subprocess.Popen(
        [*_UNSHARE, sys.executable, "-Sm", "tests.agents.model.server", rules, requests],
        cwd=_HERE.parents[1],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as server:
        assert server.stdout
        url = f"http://127.0.0.1:{int(server.stdout.readline())}"
        lab = Lab(home, url, server.pid)
        lab.script()
        _install(lab, programs)
        _configure(lab)
        yield lab


def _skip_unless_possible(programs: Sequence[str]) -> None:
    for program in programs:
        if not PINNED[program].exists():
            pytest.skip(f"the pinned {program} is not installed: see tests/agents/install")
    for tool in ("unshare", "nsenter", "node"):
        if not shutil.which(tool):
            pytest.skip(f"{tool} is not installed")
    trial = subprocess.run([*_UNSHARE, "true"], capture_output=True, text=True, check=False)
    if trial.returncode:
        pytest.skip(f"cannot create a network namespace: {trial.stderr.strip()}")


def _install(lab: Lab, programs: Sequence[str]) -> None:
    # Every name gets a shim, so that none can resolve to a CLI of the machine's own.
    for name in {*PINNED, "zulu", "copilot", "qwen", "cursor-agent", "goose"}:
        script = f"echo '{name} is not part of this lab' >&2; exit 127"
        if name in programs:
            command = f'{shlex.quote(str(PINNED[name]))} "$@"'
            script = (
                # Set out of cyberine's sight, so that the model passes for Anthropic's own API.
                f'export ANTHROPIC_BASE_URL="${{ANTHROPIC_BASE_URL:-{lab.url}}}" '
                f"{_FOR_SHORT_RUNS.get(name, '')}\n"
                # That is the lab's network, or a job's own within it.
                f"{HAS_NO_ROUTE} && exec {command}\n"
                f"exec {shlex.join(lab.prefix)} {command}"
            )
        lab.put(f".lab/bin/{name}", f"#!/bin/sh\n{script}\n").chmod(0o755)
    (lab.bin / "node").symlink_to(str(shutil.which("node")))


def _configure(lab: Lab) -> None:
    """Give each CLI a default model, and tell it where the model is."""
    lab.put(
        ".codex/config.toml",
        f'model = "mock"\nopenai_base_url = "{lab.url}/v1"\n[analytics]\nenabled = false\n',
    )
    gemini = {
        "security": {"auth": {"selectedType": "gemini-api-key"}},
        "privacy": {"usageStatisticsEnabled": False},
    }
    lab.put(".gemini/settings.json", json.dumps(gemini))
    lab.put(".config/opencode/opencode.json", json.dumps({"model": "deepseek/deepseek-flash"}))
    lab.put(".lab/models.json", json.dumps(_CATALOGUE))
    # Or opencode spends a second of each start on trying to download this package.
    lock = {"packages": {"": {"dependencies": {"@opencode-ai/plugin": "*"}}}}
    lab.put(".config/opencode/package-lock.json", json.dumps(lock))
    (lab.home / ".config/opencode/node_modules").mkdir()
    lab.put(
        ".reasonix/config.toml",
        'default_model = "mock"\n[[providers]]\nname = "mock"\nkind = "openai"\nmodel = "mock"\n'
        f'base_url = "{lab.url}/reasonix/v1"\napi_key_env = "MOCK_KEY"\n',
    )
    lab.put(".reasonix/.env", f"MOCK_KEY={REASONIX_KEY}\n")
    lab.put(".aider.conf.yml", "model: openai/mock\n")
