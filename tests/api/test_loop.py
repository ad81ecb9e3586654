from pathlib import Path

from tests.api.job import PROMPT, Job
from tests.api.server import Reply, Request, call, calls, refuses, says


def reads_app(_: Request) -> Reply:
    return calls(call("read", path="app.py"))


def test_a_model_reads_edits_tests_and_answers(job: Job) -> None:
    activities: list[str] = []
    job.environment.on_change = lambda: activities.append(job.environment.activity)
    job.server.script(
        reads_app,
        calls(call("edit", path="app.py", old="'hello'", new="'hi'")),
        calls(call("run", command="grep -c hi app.py")),
        says("It now says hi."),
    )

    assert job.work() == "It now says hi."

    assert (job.worktree / "app.py").read_text() == "def greet():\n    return 'hi'\n"
    last = job.server.requests[-1]
    assert (last.body["messages"][0]["role"], last.prompt) == ("system", PROMPT)
    assert last.tools == ["read", "list", "search", "edit", "write", "run"]
    assert last.results[-1] == "1\n[exit code 0]"
    assert activities == ["ask small", "read app.py", "edit app.py", "run grep -c hi app.py"]
    assert "> edit app.py" in job.log


def test_a_read_only_job_cannot_write_even_by_naming_a_tool_it_was_not_offered(job: Job) -> None:
    job.set_request(read_only=True)

    results = job.results_of(call("write", path="x", content=""), call("run", command="touch x"))

    assert job.server.requests[0].tools == ["read", "list", "search"]
    assert [result.startswith("Error: there is no tool") for result in results] == [True, True]
    assert not (job.worktree / "x").exists()


def test_reasoning_and_signatures_go_back_with_the_calls(job: Job) -> None:
    signed = call("read", path="app.py") | {"extra_content": {"signature": "abc"}}
    details = [{"type": "reasoning.encrypted", "data": "xyz", "id": None}]
    job.server.script(calls(signed, reasoning_content="", reasoning_details=details), says("Done."))

    job.work()

    assistant, result = job.server.requests[1].body["messages"][2:]
    assert assistant == {
        "role": "assistant",
        "content": "",
        "tool_calls": [signed],
        "reasoning_content": "",
        "reasoning_details": details,
    }
    assert result["tool_call_id"] == signed["id"]


def test_invalid_calls_are_answered_and_the_job_goes_on(job: Job) -> None:
    broken, incomplete, absent, nul = job.results_of(
        call("read", '{"path": "app'),
        call("read", file="app.py"),
        call("read", path="absent.py"),
        call("run", command="echo \0"),
    )

    assert "Invalid JSON" in broken
    assert "path: Field required" in incomplete
    assert "No such file" in absent
    assert "null byte" in nul
    echoed = job.server.requests[1].body["messages"][2]["tool_calls"][0]
    assert echoed["function"]["arguments"] == "{}"


def test_a_call_with_no_id_and_unquoted_arguments_is_understood(job: Job) -> None:
    bare = {"function": {"name": "read", "arguments": {"path": "app.py", "first_line": 2}}}
    assert job.results_of(bare) == ["2\t    return 'hello'"]


def test_running_out_of_turns_is_a_failure_that_the_model_was_warned_of(job: Job) -> None:
    job.set_limits(turns=3)
    job.server.otherwise = reads_app

    assert job.failure().detail == "the model had not finished after 3 turns"
    assert len(job.server.requests) == 3
    assert job.server.requests[-1].results[-1].endswith("[1 turn left, with your answer]")


def test_a_long_job_forgets_whole_old_turns_and_keeps_the_task(job: Job) -> None:
    job.set_limits(history_characters=1500)
    job.server.script(*[reads_app] * 12, says("Done."))

    job.work()

    last = job.server.requests[-1]
    kept = len(last.results)
    assert 0 < kept <= 5
    assert last.prompt.startswith(PROMPT)
    assert f"omits your first {12 - kept} turns" in last.prompt
    assert [m["role"] for m in last.body["messages"][2:]] == ["assistant", "tool"] * kept


def test_a_model_with_a_small_context_goes_on_with_less_history(job: Job) -> None:
    full = refuses(400, "request exceeds the available context size")
    job.server.script(reads_app, reads_app, full, says("Done."))

    assert job.work() == "Done."
    assert [len(request.results) for request in job.server.requests] == [0, 1, 2, 1]


def test_one_turn_cannot_fill_the_context(job: Job) -> None:
    job.set_limits(history_characters=1000)
    (job.worktree / "long.txt").write_text("x" * 600)

    read, refused = job.results_of(call("read", path="long.txt"), call("read", path="long.txt"))

    assert read.endswith("x" * 600)
    assert refused.startswith("Error: not done")


def test_a_follow_up_outlasts_the_turns_that_are_dropped(job: Job, tmp_path: Path) -> None:
    job.set_request(session_directory=tmp_path)
    job.server.script(reads_app, says("First answer."))
    job.work()
    job.set_request(prompt="Now do more.", session=job.environment.session)
    job.set_limits(history_characters=1000)
    job.server.script(*[reads_app] * 8, says("Second answer."))

    assert job.work() == "Second answer."

    assert job.server.requests[2].body["messages"][-2:] == [
        {"role": "assistant", "content": "First answer."},
        {"role": "user", "content": "Now do more."},
    ]
    assert job.server.requests[-1].prompt.startswith(f"{PROMPT}\n\nNow do more.")
