"""The stand-in agents of the night benchmark: author, mediator, reviewer and planner.

This file is run as an agent's command, by cyberine and by the serial loop alike. It imports only
the standard library, so that it starts quickly. Its argument is a directory with `night.json`,
in which it also counts its calls.

An author applies its task's patch. It is blocked if the patch does not fit, or if its work is sent
back although the whole patch is there. Its first turn depends on a behaviour that the seed deals,
which is the same for every contender and every new start. A later turn writes the right patch. The
mediator applies the patch to the other side or is blocked, and the closing review always approves.
"""

import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

NEED_THE_USER = ("blocked", "asks")
_MISSING = "What this task builds on is missing.\nSTATUS: blocked"
_DIFF = ("diff-tree", "-r", "--no-renames", "--binary", "--full-index")
# A result is a few commits above its base: one for each turn, and perhaps a merge.
_NEAREST_ANCESTORS = 8


class Patch(NamedTuple):
    """The change from one commit or tree to another."""

    old: str
    new: str


class Git:
    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def __call__(self, *args: str, stdin: str = "", index: str | None = None) -> str:
        # Text mode would turn the carriage returns of a patch into newlines.
        done = subprocess.run(
            ["git", *args],
            cwd=self.directory,
            env=os.environ | ({"GIT_INDEX_FILE": index} if index else {}),
            input=os.fsencode(stdin),
            capture_output=True,
            check=True,
        )
        return os.fsdecode(done.stdout)

    def paths(self, patch: Patch) -> list[str]:
        return self("diff-tree", "-r", "-z", "--name-only", *patch).split("\0")[:-1]

    def effect(self, patch: Patch, without: Collection[str] = ()) -> dict[tuple[str, str], int]:
        """Count how often each file gains or loses each line, wherever in the file that is."""
        counts: Counter[tuple[str, str]] = Counter()
        excluded = (f":(exclude,literal){path}" for path in without)
        file, is_in_hunk = "", False
        for line in self(*_DIFF, "-U0", *patch, "--", ".", *excluded).split("\n"):
            if line.startswith("diff --git "):
                file, is_in_hunk = line, False
                counts[file, "\n"] = 1  # a file whose lines only move has changed too
            elif line.startswith("@@"):
                is_in_hunk = True
            elif is_in_hunk and line.startswith(("+", "-")):
                counts[file, line[1:]] += 1 if line[0] == "+" else -1
        return {key: count for key, count in counts.items() if count}

    def applied(self, patch: Patch, base: str) -> str | None:
        """Return the tree that a three-way application gives, or None if the patch does not fit.

        A patch that removes a line which is not there yet merges cleanly, and does nothing. That
        does not fit either.
        """
        with tempfile.TemporaryDirectory() as directory:
            index = f"{directory}/index"
            self("read-tree", base, index=index)
            try:
                self("apply", "--cached", "--3way", stdin=self(*_DIFF, "-p", *patch), index=index)
            except subprocess.CalledProcessError:
                return None
            tree = self("write-tree", index=index).strip()
        return tree if self.effect(Patch(base, tree)) == self.effect(patch) else None

    def tree_of_files(self) -> str:
        self("add", "--all")
        return self("write-tree").strip()

    def check_out(self, tree: str) -> None:
        self("read-tree", "-u", "--reset", tree)


def write(git: Git, patch: Patch, behaviour: str, is_first: bool, memory: Path, prompt: str) -> str:
    """Take an author's turn. A later turn takes the last one's change back, and does the task."""
    found = base = git.tree_of_files()
    if "# Work in progress" in prompt:  # the latest commit has what a call that was cut off left
        found = base = git("rev-parse", "HEAD^^{tree}").strip()
    elif not is_first and memory.exists():
        base = git.applied(Patch(*reversed(memory.read_text().split())), found) or found
    right = git.applied(patch, base)
    # If the whole patch is there and still falls short, the check needs another task's work.
    if right is None or (right == found and "# The time ran out" not in prompt):
        return _MISSING
    if behaviour == "asks":
        return "QUESTION: Which of the two behaviours do you want?"
    if behaviour == "blocked":
        Path("TODO").write_text("Do the task.\n")
        return "I could not do this, and left a TODO.\nSTATUS: blocked"
    git.check_out(right)
    if is_first and behaviour == "weakens":
        tests = [Path(one) for one in git("ls-files", "-z", "--", "*test*").split("\0")[:-1]]
        max(tests, key=lambda one: one.stat().st_size).write_text("")
    elif is_first and behaviour in ("wrong", "slow"):
        _spoil(git, Patch(base, right))
    memory.write_text(f"{base} {git.tree_of_files()}")
    if is_first and behaviour == "slow":
        time.sleep(3600)
    return "STATUS: done"


def _spoil(git: Git, change: Patch) -> None:
    """Leave out half of the changed files, or add a syntax error if there is only one."""
    paths = git.paths(change)
    if len(paths) > 1:
        left_out = (f":(literal){path}" for path in paths[len(paths) // 2 :])
        git("restore", "--staged", "--worktree", f"--source={change.old}", "--", *left_out)
    else:
        Path(paths[0]).parent.mkdir(parents=True, exist_ok=True)
        with Path(paths[0]).open("a") as file:
            file.write("\n)(\n")


def mediate(git: Git, patch: Patch) -> str:
    """Resolve a conflict by applying the task's patch to the other side."""
    if (tree := git.applied(patch, "HEAD")) is None:
        return _MISSING
    git.check_out(tree)
    return "STATUS: done"


def review(git: Git, patch: Patch, prompt: str) -> str:
    """Approve if the commit differs from one of its ancestors by the task's patch, and no more."""
    # Files that configure agents are the start commit's here, and the prompt lists them.
    listed = prompt.partition("Read their new versions in the diff:\n")[2].partition("\n\n")[0]
    restored = [line.removeprefix("| ") for line in listed.splitlines()]
    wanted = git.effect(patch, restored)
    for ancestor in git("rev-list", f"-{_NEAREST_ANCESTORS}", "HEAD").split():
        if git.effect(Patch(ancestor, "HEAD"), restored) == wanted:
            return "TESTS: justified\nVERDICT: approve"
    return "The change is not what the task asks for.\nVERDICT: reject"


def _run_tests(check: str) -> None:
    """Run the tests once, as an agent does before it finishes, and ignore the outcome."""
    command = ["cyberine", "check"] if "CYBERINE_CLIENT" in os.environ else ["sh", "-c", check]
    subprocess.run(command, capture_output=True, check=False)


def _refusal(trouble: Path) -> str | None:
    """Return the provider's error, if the file names one that still lasts."""
    message, until = json.loads(trouble.read_text()) if trouble.exists() else (None, 0)
    left = until - time.time()
    return message.format(seconds=math.ceil(left)) if left > 0 else None


def answer(directory: Path, prompt: str) -> str:
    role, run = os.environ["CYBERINE_ROLE"], os.environ["CYBERINE_RUN"]
    turn = os.environ.get("CYBERINE_TURN", "1")
    refusal = _refusal(directory / "trouble")
    with (directory / "calls").open("a") as calls:
        calls.write(f"{'refused' if refusal else role} {turn} {run}\n")
    if refusal:
        if role == "implement" and turn == "1":
            Path("HALF-DONE").write_text("This must not land.\n")
        sys.exit(refusal)
    # The items' ids are known only once the backlog is queued, and by then its planner has begun.
    while not (directory / "night.json").exists():
        time.sleep(0.05)
    night = json.loads((directory / "night.json").read_text())
    time.sleep(night["seconds"])
    if role == "order":
        return json.dumps({"items": night["plan"]})
    if role == "review" and run == night["backlog"]:
        return "VERDICT: approve"
    git, task = Git(Path.cwd()), night["tasks"][run]
    patch = Patch(*task["patch"])
    if role == "review":
        return review(git, patch, prompt)
    if role == "mediate":
        said = mediate(git, patch)
    else:
        is_first, memory = role == "implement" and turn == "1", directory / f"last-turn-{run}"
        said = write(git, patch, task["behaviour"], is_first, memory, prompt)
    if said == "STATUS: done":
        _run_tests(night["check"])
    return said


if __name__ == "__main__":
    print(answer(Path(sys.argv[1]), sys.stdin.read()))
