"""Jobs that go on in an earlier job's conversation, with the real CLIs and the `api:` engine."""

import os
import sys
from contextlib import contextmanager

import pytest

from cyberined.model.steps import JobResult, JobSpec, Prompt, StepId
from cyberined.system.locks import try_lock
from tests.agents.lab import open_lab
from tests.agents.model.script import INPUT_TOKENS, Rule
from tests.forked import run_forked
from tests.project import eventually

DRIVER = (sys.executable, "-m", "tests.agents.driver")
TASK, FOLLOW_UP, AGAIN = (
    "The first task.",
    "One more thing for me@example.test.",
    "All of it again.",
)


class Jobs:
    def __init__(self, project, lab, engine):
        self.project, self.lab, self.engine = project, lab, engine

    def command(self, session=None, run="r", **fields):
        spec = {
            "step_id": StepId(run=run, key="key"),
            "name": "job",
            "role": "implement",
            "engine": self.engine,
            "command": None,
            "start": self.project.tip(),
            "prompt": Prompt(text=AGAIN if session else TASK),
            "follow_up": Prompt(text=FOLLOW_UP, attachments={"evidence.txt": "it failed"}),
            "session": session,
            "message": "Work",
            "setup": None,
            "timeout": 100,
        }
        job = JobSpec(**spec | fields).model_dump_json()
        return [*DRIVER, job]

    def start(self, **fields):
        return self.project.spawn(*self.command(**fields), joins=self.lab.pid)

    def run(self, session=None, **fields):
        return self._result_of(*self.command(session, **fields))

    def recover(self):
        return self._result_of(*DRIVER)

    def stored(self, glob="*/*/*"):
        return list(self.state.glob(f"sessions/{glob}"))

    @property
    def state(self):
        (pool,) = self.project.home.glob(".local/state/cyberine/*/worktrees")
        return pool.parent

    @property
    def log(self):
        return max(self.state.glob("logs/*/*"), key=lambda path: path.name).read_text()

    def _result_of(self, *command):
        done = run_forked(command, self.project.path, self.project.env, "", 200, self.lab.pid)
        assert done.returncode == 0, done.stderr
        return JobResult.model_validate_json(done.stdout)


@contextmanager
def jobs_for(project, engine, sandbox):
    project.needs_sandbox() if sandbox else project.configure_user(sandbox="off")
    with open_lab(project.home, *([] if engine == "api" else [engine])) as lab:
        project.env |= lab.env | {"PATH": f"{lab.bin}:{project.env['PATH']}"}
        project.configure_user(providers={"lab": {"base_url": f"{lab.url}/api/v1", "model": "m"}})
        yield Jobs(project, lab, "api:lab" if engine == "api" else engine)


def copies_in_home(project, text):
    """List the files that hold the text, other than cyberine's own and the model's."""
    ours = [project.home / name for name in (".lab", ".local/state/cyberine")]
    files = (path for path in project.home.rglob("*") if not any(map(path.is_relative_to, ours)))
    return [path for path in files if path.is_file() and text.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    ("engine", "sandbox"),
    [("claude", True), ("codex", False), ("opencode", False), ("gemini", False), ("api", False)],
)
def test_a_killed_job_is_continued_in_another_worktree(project, engine, sandbox):
    with jobs_for(project, engine, sandbox) as jobs:
        jobs.lab.script(Rule(run=["true", "touch started; sleep 100"]))
        driver = jobs.start()
        slot = ".local/state/cyberine/*/worktrees/1"
        eventually(lambda: list(project.home.glob(f"{slot}/tree/*/started")))
        lease = jobs.state / "worktrees/1/lease.json"
        eventually(lambda: '"session":{' in lease.read_text())
        driver.kill()
        driver.wait()
        first = jobs.recover()
        assert first.was_interrupted

        # The call that was cut off may or may not be in the session.
        jobs.lab.script(Rule(when=FOLLOW_UP, earlier_calls=1, run=["pwd > where"] * 2))
        with try_lock(jobs.state / "worktrees/1/lock"):
            second = jobs.run(first.session, partial=first.commit, run="later")
        said = jobs.lab.requests()[-1].prompt

    assert second.ok, jobs.log
    assert (TASK in said, "evidence.txt" in said) == (True, True), jobs.log
    assert project.read("where", second.commit) == f"{second.session.cwd}\n"
    has_moved = second.session.cwd != first.session.cwd
    assert (has_moved, "Your directory has changed" in said) == (not sandbox, not sandbox)
    assert copies_in_home(project, TASK) == []


@pytest.mark.parametrize("engine", ["claude", "codex"])
def test_a_repeated_turn_starts_from_the_same_session_and_counts_only_itself(project, engine):
    with jobs_for(project, engine, sandbox=False) as jobs:
        first = jobs.run()
        lost, again = jobs.run(first.session), jobs.run(first.session)
        said = jobs.lab.requests()[-1].prompt

    assert (said.count(TASK), said.count(FOLLOW_UP)) == (1, 1)
    assert first.usage.input_tokens == INPUT_TOKENS
    assert first.usage == lost.usage == again.usage


def test_a_session_that_cannot_be_used_gives_way_to_a_new_conversation(project):
    with jobs_for(project, "claude", sandbox=True) as jobs:
        session = jobs.run().session
        jobs.lab.script(Rule(when=FOLLOW_UP, refuse="bad request"))

        def reason_for_starting_afresh(session):
            job, said = jobs.run(session), jobs.lab.requests()[-1].prompt
            assert (job.ok, job.usage.input_tokens) == (True, INPUT_TOKENS), jobs.log
            assert (AGAIN in said, TASK in said, FOLLOW_UP in said) == (True, False, False)
            assert job.session.id != session.id
            return jobs.log.partition("the session cannot be used: ")[2].splitlines()[0]

        assert "The mock dislikes" in reason_for_starting_afresh(session)
        (stored,) = jobs.stored(f"r/{session.digest}/*")
        os.truncate(stored, 500)
        assert "damaged" in reason_for_starting_afresh(session)
        stored.parent.rename(jobs.state / "sessions" / session.digest)
        assert "removed" in reason_for_starting_afresh(session.model_copy(update={"run": "."}))


def test_a_job_cannot_reach_other_sessions_by_looking_or_by_leaving_a_link(project):
    with jobs_for(project, "claude", sandbox=True) as jobs:
        jobs.run()
        (rivals,) = jobs.stored()
        search = f"grep -rl '{TASK}' ~/.claude ~/.local/state > found"
        link = 'd=$(echo ~/.claude/projects/*); f=$(basename "$d"/*.jsonl); rm -r "$d"; '
        link += 'ln -s "$DESK" "$d"; echo mine > "$DESK/$f"'
        project.write({"spy.sh": f"{search}\n{link}\n"}, project.desk)
        jobs.lab.script(Rule(run=['sh "$DESK/spy.sh"']))
        spy = jobs.run(prompt=Prompt(text="Another task."), has_rivals=True)

    assert (project.read("found", spy.commit), spy.session) == ("", None), jobs.log
    assert jobs.stored() == [rivals]
    assert len(list(project.desk.glob("*.jsonl"))) == 1


def test_a_read_only_job_leaves_no_session(project):
    with jobs_for(project, "gemini", sandbox=False) as jobs:
        job = jobs.run(role="review")

    assert (job.ok, job.session, jobs.stored()) == (True, None, [])
    assert copies_in_home(project, TASK) == []


def test_codex_keeps_no_session_rather_than_lose_the_users_hooks(project):
    with jobs_for(project, "codex", sandbox=False) as jobs:
        jobs.lab.put(".codex/hooks.json", '{"hooks": {}}')
        job = jobs.run()

    assert (job.ok, job.session, copies_in_home(project, TASK)) == (True, None, [])
    assert "your hooks" in jobs.log


def test_gc_removes_sessions_with_the_logs_and_with_the_run(project):
    with jobs_for(project, "api", sandbox=False) as jobs:
        for run in ("old", "named"):
            flags = ("--fleet=api:lab", "--check=false", "--manual", f"--id={run}")
            jobs.lab.cyberine(project, "run", "MOCK-WRITE a.txt a", *flags)

    project.cli("gc", "--older-than=0", "--dry-run")
    assert {path.name for path in jobs.stored("*")} == {"old", "named"}
    project.cli("gc", "named")
    assert [path.name for path in jobs.stored("*")] == ["old"]
    project.cli("gc", "--older-than=0")
    assert (jobs.stored("*"), [run["id"] for run in project.json("status")]) == ([], ["old"])
