import os
import re
import stat

import pytest

from cyberined.engines.chat_api.agent import MAX_FILE_BYTES, MAX_RESULT_CHARACTERS
from tests.api.job import Job
from tests.api.server import call


def test_read_gives_a_range_and_says_where_to_go_on(job: Job) -> None:
    (job.worktree / "a.txt").write_bytes(b"one\r\ntw\x0co\r\nthr\xe9e\r\nfour")

    assert job.results_of(
        call("read", path="a.txt", first_line=2, line_count=2),
        call("read", path="a.txt", first_line=5),
    ) == [
        "2\ttw\x0co\n3\tthr\ufffde\n[the file has 4 lines; go on with first_line=4]",
        "[the file has 4 lines]",
    ]


def test_read_says_what_it_cut_from_long_lines(job: Job) -> None:
    (job.worktree / "a.txt").write_text(f"{'x' * 5000}\n" * 100)

    [result] = job.results_of(call("read", path="a.txt"))

    *lines, note = result.split("\n")
    assert len("\n".join(lines)) <= MAX_RESULT_CHARACTERS
    assert lines[0].endswith("x[3000 more characters left out]")
    assert note.endswith(f"first_line={len(lines) + 1}]")


def test_a_fifo_a_directory_and_a_huge_file_are_refused(job: Job) -> None:
    os.mkfifo(job.worktree / "pipe")
    with (job.worktree / "huge").open("wb") as huge:
        huge.truncate(MAX_FILE_BYTES + 1)

    assert job.results_of(
        call("read", path="pipe"),
        call("write", path="pipe", content="x"),
        call("read", path="."),
        call("edit", path="huge", old="a", new="b"),
    ) == [
        "Error: pipe is not a regular file",
        "Error: pipe is not a regular file",
        "Error: worktree is a directory",
        "Error: huge is larger than 32 MiB; search it instead",
    ]


def test_list_and_search_see_new_files_but_not_ignored_ones(job: Job) -> None:
    (job.worktree / ".gitignore").write_text("*.log\n")
    (job.worktree / "noise.log").write_text("hello\n")

    _, listed, found, narrowed, nothing, bad = job.results_of(
        call("write", path="src/née.py", content="--HELLO\n"),
        call("list"),
        call("search", pattern="hel+o", ignore_case=True),
        call("search", pattern="--H", path="src/*.py"),
        call("search", pattern="absent"),
        call("search", pattern="("),
    )

    assert sorted(listed.split("\n")) == [".gitignore", "app.py", "src/née.py"]
    assert found == "app.py:2:    return 'hello'\nsrc/née.py:1:--HELLO"
    assert narrowed == "src/née.py:1:--HELLO"
    assert nothing == "[no matches]"
    assert bad.startswith("Error: fatal:")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (b"caf\xe9\r\na\r\nb\r\nend\n", b"caf\xe9\r\nx\r\n\\1\r\ny\r\nend\n"),
        (b"dos\r\na\nb\n\xff", b"dos\r\nx\n\\1\ny\n\xff"),
        (b"\xef\xbb\xbfa\r\nb", b"\xef\xbb\xbfx\r\n\\1\r\ny"),
    ],
)
def test_an_edit_keeps_all_other_bytes_and_the_mode(job: Job, before: bytes, after: bytes) -> None:
    script = job.worktree / "script"
    script.write_bytes(before)
    script.chmod(0o750)

    job.results_of(call("edit", path="script", old="a\nb", new="x\n\\1\ny"))

    assert script.read_bytes() == after
    assert stat.S_IMODE(script.stat().st_mode) == 0o750


def test_an_edit_must_match_once_unless_it_asks_for_all(job: Job) -> None:
    (job.worktree / "a.txt").write_text("a.c abc a.c")

    absent, ambiguous, everywhere = job.results_of(
        call("edit", path="a.txt", old="z", new="1"),
        call("edit", path="a.txt", old="a.c", new="2"),
        call("edit", path="a.txt", old="a.c", new="3", replace_all=True),
    )

    assert "is not in a.txt" in absent
    assert "occurs 2 times" in ambiguous
    assert everywhere == "Replaced 2 occurrences in a.txt."
    assert (job.worktree / "a.txt").read_text() == "3 abc 3"


def test_run_gives_both_streams_in_order_and_has_no_key(job: Job) -> None:
    command = 'echo out; echo err >&2; echo "key=$LOCAL_KEY"; exit 3'
    assert job.results_of(call("run", command=command)) == ["out\nerr\nkey=\n[exit code 3]"]


def test_run_keeps_the_start_and_the_end_of_a_flood(job: Job) -> None:
    [result] = job.results_of(call("run", command="seq 50000"))

    lines = result.split("\n")
    assert (lines[0], lines[-2:]) == ("1", ["50000", "[exit code 0]"])
    assert f"[{50000 - sum(line.isdigit() for line in lines)} lines left out]" in lines
    assert len(result) < MAX_RESULT_CHARACTERS + 100


def test_a_command_that_hangs_is_stopped_and_the_job_goes_on(job: Job) -> None:
    [result] = job.results_of(call("run", command="sleep 600", timeout_seconds=0.2))
    assert result.endswith("[stopped: still running after 0.2s]")


@pytest.mark.parametrize(
    ("path", "reason"),
    [
        ("../home/notes.txt", "outside the worktree"),
        ("{home}/notes.txt", "outside the worktree"),
        ("../scratch/prompt.md", "outside the worktree"),
        ("door/notes.txt", "outside the worktree"),
        ("dangling", "outside the worktree"),
        ("loop/../door/notes.txt", "(loop of symbolic links|outside the worktree)"),
        (".git/config", "git's own data"),
        ("vendor/.GIT/config", "git's own data"),
        ("settings", "git's own data"),
    ],
)
def test_file_tools_keep_to_the_worktree(job: Job, path: str, reason: str) -> None:
    home = job.worktree.parent / "home"
    (home / "notes.txt").write_text("private")
    config = (job.worktree / ".git/config").read_text()
    links = {"door": home, "dangling": home / "new", "loop": "loop", "settings": ".git/config"}
    for name, target in links.items():
        (job.worktree / name).symlink_to(target)
    path = path.format(home=home)

    results = job.results_of(
        call("read", path=path),
        call("list", path=path),
        call("search", pattern=".", path=path),
        call("edit", path=path, old="r", new="R", replace_all=True),
        call("write", path=path, content="changed"),
    )

    assert [bool(re.match(f"Error: .*{reason}", result)) for result in results] == [True] * 5
    assert {file.name: file.read_text() for file in home.iterdir()} == {"notes.txt": "private"}
    assert (job.worktree / ".git/config").read_text() == config


def test_a_search_does_not_follow_links_out_of_the_worktree(job: Job) -> None:
    notes = job.worktree.parent / "home/notes.txt"
    notes.write_text("private\n")
    (job.worktree / "link").symlink_to(notes)
    (job.worktree / "door").symlink_to(notes.parent)

    assert job.results_of(call("search", pattern="^private")) == ["[no matches]"]


def test_an_artifact_can_be_written_but_not_through_a_link(job: Job) -> None:
    artifacts, elsewhere = (job.environment.scratch / name for name in ("artifacts", "elsewhere"))
    write = call("write", path=str(artifacts / "report.md"), content="Seen.")
    job.results_of(write)
    assert (artifacts / "report.md").read_text() == "Seen."

    artifacts.symlink_to(artifacts.rename(elsewhere))

    assert "outside the worktree" in job.results_of(write)[0]


def test_an_attachment_cannot_be_changed(job: Job) -> None:
    diff = job.attach("a.diff", "+new\n")

    [result] = job.results_of(call("write", path=str(diff), content=""))

    assert "outside the worktree" in result
    assert diff.read_text() == "+new\n"
