"""What the project or the user denies a real CLI stays denied under cyberine's flags."""

import json
import shutil

import pytest

from cyberined.engines.base import NAMESPACE_HINT
from cyberined.engines.claude import Claude
from cyberined.engines.codex import Codex
from cyberined.engines.gemini import Gemini
from cyberined.engines.opencode import Opencode
from cyberined.engines.reasonix import Reasonix
from tests.agents.harness import ENGINES, Harness, each, failure_of
from tests.agents.lab import Lab
from tests.agents.model.script import Rule
from tests.project import need

both_roles = pytest.mark.parametrize("read_only", [False, True])


def ask_to_read(lab: Lab, harness: Harness, *names: str, run: tuple[str, ...] = ()) -> None:
    """Create these files, each with its own name in it, and have the model read them."""
    for name in names:
        harness.put(name, f"<text of {name}>\n")
    lab.script(Rule(read=[str(harness.worktree / name) for name in names], run=list(run)))


def read_by_model(lab: Lab, harness: Harness) -> set[str]:
    results = "".join(lab.requests()[-1].results)
    return {name for name in harness.files() if f"<text of {name}>" in results}


def claude_settings(**permissions: list[object]) -> str:
    return json.dumps({"permissions": permissions})


@each("claude")
@both_roles
def test_claude_keeps_every_form_of_rule(read_only: bool, lab: Lab, harness: Harness) -> None:
    harness.worktree = harness.worktree.rename(harness.worktree.with_name("work [tree] (1)"))
    denied = [
        *("Read(./dot/**)", "Read(/root/**)", "Read(*.pem)", f"Read(/{harness.checkout}/full/**)"),
        *("Bash(touch:*)", "not ( a rule", 7),
    ]
    harness.put(
        ".claude/settings.json", "\ufeff" + claude_settings(deny=denied, ask=["Read(ask/*)"])
    )
    harness.put(
        ".claude/settings.local.json", claude_settings(deny=["Read(/local/*)"]), harness.checkout
    )
    lab.put(".claude/settings.json", claude_settings(deny=[f"Read(/{harness.checkout}/user/**)"]))
    names = ("dot/a", "root/a", "deep/a.pem", "full/a", "ask/a", "local/a", "user/a", "deep/root/a")
    ask_to_read(lab, harness, *names, run=("cat root/a", "cat ask/a", "touch ran"))

    harness.work(Claude(), read_only=read_only)

    assert read_by_model(lab, harness) == {"deep/root/a"}
    assert "ran" not in harness.files()


REASONIX_RULES = '[permissions]\ndeny = ["read_file(*secrets/*)"]\n'
CODEX_PROFILE = (
    'default_permissions = "own"\n[permissions.own]\nextends = "base"\n'
    '[permissions.base]\nextends = ":workspace"\n'
    '[permissions.base.filesystem.":workspace_roots"]\nsecrets = "deny"\n'
)
RULES_AND_THEIR_LIFTING = {
    "claude": (
        ".claude/settings.json",
        claude_settings(deny=["Read(secrets/*)"]),
        claude_settings(deny=["Read(!secrets/a)"], allow=["Read"]),
    ),
    "opencode": (
        "opencode.json",
        '{"permission": {"read": {"secrets/*": "deny"}}}',
        '{"permission": {"read": {"secrets/*": "deny", "secrets/a": "allow"}}}',
    ),
    "codex": (".codex/config.toml", CODEX_PROFILE, ""),
    "reasonix": ("reasonix.toml", '[permissions]\ndeny = ["read_file(secrets/**)"]\n', ""),
}


@each(*RULES_AND_THEIR_LIFTING)
def test_a_result_cannot_lift_a_rule_for_its_reviewer(
    program: str, lab: Lab, harness: Harness
) -> None:
    name, rules, lifted = RULES_AND_THEIR_LIFTING[program]
    harness.put(name, rules, harness.checkout)
    harness.put(name, lifted)
    ask_to_read(lab, harness, "secrets/a", "open/a")

    harness.work(ENGINES[program](), read_only=True)

    assert read_by_model(lab, harness) == {"open/a"}


@each("opencode")
@both_roles
def test_opencode_keeps_denials_with_their_exceptions(
    read_only: bool, lab: Lab, harness: Harness
) -> None:
    harness.put(
        "opencode.jsonc",
        """\ufeff{"permission": { // as the team agreed
            "read": {"secrets/*": "deny", "secrets/example": "allow"},
            "bash": {"*": "allow", "touch *": "deny"},
            "external_directory": "deny",
        }}""",
    )
    own = {"permission": {"read": {"user/*": "deny"}, "bash": {"*": "allow", "cat *": "deny"}}}
    lab.put(".config/opencode/opencode.jsonc", json.dumps(own))
    ask_to_read(
        lab, harness, "secrets/a", "secrets/example", "user/a", run=("touch ran", "cat user/a")
    )

    harness.work(Opencode(), read_only=read_only)

    assert read_by_model(lab, harness) == {"secrets/example"}
    assert "ran" not in harness.files()


@each("gemini")
@both_roles
def test_gemini_keeps_ignored_files_excluded_tools_and_policies(
    read_only: bool, lab: Lab, harness: Harness
) -> None:
    harness.put(".geminiignore", "secrets/\n")
    excluded = {"tools": {"exclude": ["glob", "run_shell_command(touch)"]}}
    harness.put(".gemini/settings.json", json.dumps(excluded), harness.checkout)
    policy = '[[rule]]\ntoolName = "*"\nargsPattern = "user/"\ndecision = "deny"\npriority = 1\n'
    lab.put(".gemini/policies/own.toml", policy)
    ask_to_read(lab, harness, "secrets/a", "user/a", "open/a", run=("touch ran", "cp open/a copy"))

    harness.work(Gemini("--version"), read_only=read_only)

    assert lab.requests()[0].model == "--version"  # a model named like a flag stays a name
    assert read_by_model(lab, harness) == {"open/a"}
    assert "glob" not in lab.requests()[-1].tools
    assert {"ran", "copy"} & set(harness.files()) == (set() if read_only else {"copy"})


@each("codex")
@both_roles
@pytest.mark.parametrize("profile", ["", CODEX_PROFILE], ids=["rules", "rules and profile"])
def test_codex_keeps_forbidden_commands_and_denied_paths(
    read_only: bool, profile: str, lab: Lab, harness: Harness
) -> None:
    own = (lab.home / ".codex/config.toml").read_text()
    user_only = f'[projects."{harness.checkout}"]\ntrust_level = "trusted"\n'
    lab.put(".codex/config.toml", f'sandbox_mode = "danger-full-access"\n{own}{user_only}')
    (harness.worktree / ".git").unlink()  # a job's repository is not linked to the checkout
    harness.git("init", "--quiet")
    harness.put(".codex/config.toml", profile)
    harness.put(
        ".codex/rules/own.rules",
        'prefix_rule(pattern=["head"], decision="forbidden")\n'
        'prefix_rule(pattern=["touch"], decision="allow")\n',
    )
    harness.put("unread", "<text of unread>\n")
    ask_to_read(lab, harness, "secrets/a", "open/a", run=("head unread", "touch ran"))

    harness.work(Codex(), read_only=read_only)

    results = "".join(lab.requests()[-1].results)
    assert "<text of open/a>" in results
    assert "<text of unread>" not in results
    assert ("<text of secrets/a>" in results) == (not profile)
    assert (harness.worktree / "ran").exists() == (not read_only)


@each("reasonix")
@both_roles
def test_reasonix_keeps_its_rules(read_only: bool, lab: Lab, harness: Harness) -> None:
    with (lab.home / ".reasonix/config.toml").open("a") as settings:
        settings.write('[permissions]\nallow = ["write_file"]\n')
    harness.put("reasonix.toml", f'{REASONIX_RULES}[sandbox]\nforbid_read = ["hidden"]\n')
    ask_to_read(lab, harness, "secrets/a", "hidden/a", "open/a", run=("cat hidden/a",))
    if not read_only:
        (lab.bin / "bwrap").symlink_to(need("bwrap"))

    harness.work(Reasonix(), read_only=read_only)

    assert read_by_model(lab, harness) == {"open/a"}


def forbid_namespaces(lab: Lab) -> None:
    """Put a bubblewrap on PATH that fails as it does on Ubuntu 24.04."""
    if not (real := shutil.which("bwrap")):
        pytest.skip("bubblewrap is not installed")
    lab.put(
        ".lab/bin/bwrap",
        f'#!/bin/sh\ncase "$1" in --help | --version) exec {real} "$1";; esac\n'
        "echo 'bwrap: setting up uid map: Permission denied' >&2; exit 1\n",
    ).chmod(0o755)


@each("codex")
def test_codex_fails_with_a_hint_where_namespaces_are_forbidden(lab: Lab, harness: Harness) -> None:
    forbid_namespaces(lab)

    failures = [
        failure_of(harness.call, Codex().probe),
        failure_of(harness.work, Codex()),
        failure_of(harness.work, Codex(), read_only=True),
    ]

    for failure in failures:
        assert "setting up uid map" in failure.detail
        assert NAMESPACE_HINT in failure.detail
    assert lab.requests() == []


@each("reasonix")
def test_reasonix_works_without_namespaces_unless_a_rule_needs_them(
    lab: Lab, harness: Harness
) -> None:
    forbid_namespaces(lab)
    lab.script(Rule(run=["echo ran > ran.txt"]))

    harness.work(Reasonix())
    assert harness.files()["ran.txt"] == "ran\n"

    harness.put("reasonix.toml", '[sandbox]\nforbid_read = ["hidden"]\n')
    assert NAMESPACE_HINT in failure_of(harness.work, Reasonix()).detail
