import base64
from pathlib import Path

import pytest

from tests.api.job import PROMPT, SCHEMA, Job
from tests.api.server import call, calls, refuses, says

PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
PDF = b"%PDF-1.4\n1 0 obj <</Filter /FlateDecode>>\n"


def test_images_go_with_the_task_and_stay_in_its_session(job: Job, tmp_path: Path) -> None:
    images = [job.attach("misnamed.jpg", PNG)]
    job.set_request(images=images, schema=SCHEMA, session_directory=tmp_path)
    job.server.otherwise = says("Done.")

    job.work()
    job.set_request(images=(), prompt="More.", session=job.environment.session)
    job.work()

    url = f"data:image/png;base64,{base64.b64encode(PNG).decode()}"
    parts = [{"type": "text", "text": PROMPT}, {"type": "image_url", "image_url": {"url": url}}]
    assert [request.prompt for request in job.server.requests] == [parts, parts]


@pytest.mark.parametrize(
    ("status", "message"),
    [(404, "No endpoints found that support image input"), (500, "image input is not supported")],
)
def test_a_model_that_refuses_images_fails_at_once(job: Job, status: int, message: str) -> None:
    job.set_request(images=[job.attach("a.png", PNG)])
    job.server.otherwise = refuses(status, message)

    failure = job.failure()

    assert (failure.kind, len(job.server.requests)) == ("other", 1)
    assert failure.detail.startswith("local refuses the attached images for small; use a model")
    assert message in failure.detail


def test_a_file_that_is_no_image_is_not_sent_as_one(job: Job) -> None:
    job.set_request(images=[job.attach("a.png", "<html>")])

    assert "a.png is no PNG" in job.failure().detail
    assert job.server.requests == []


def test_a_binary_file_is_read_as_text_or_not_at_all(job: Job, tmp_path: Path) -> None:
    files = {"a.pdf": PDF, "b.png": PNG, "c.docx": b"PK\3\4\0\0", "d.txt": "é\n".encode("utf-16")}
    reads = [call("read", path=str(job.attach(name, data))) for name, data in files.items()]
    job.environment.env = {"PATH": str(tmp_path)}

    pdf, image, archive, wide = job.results_of(*reads)

    assert "pdftotext, from poppler, is not installed. If the job depends on it, say" in pdf
    assert image.startswith("Error: b.png is an image")
    assert archive.startswith("Error: c.docx is a binary file")
    assert wide == "1\té"

    (tmp_path / "pdftotext").write_text('#!/bin/sh\necho "the text of ${4##*/}"\n')
    (tmp_path / "pdftotext").chmod(0o755)
    assert job.results_of(reads[0]) == ["1\tthe text of a.pdf"]


def test_the_log_reads_as_a_conversation(job: Job) -> None:
    actions = (call("run", command="echo noise; exit 3"), call("read", path="../home/x"))
    job.server.script(refuses(503, "busy"), calls(*actions), says("All\ndone."))

    job.work()

    assert job.conversation.splitlines() == [
        "error: local answered HTTP 503: busy; retrying in 0s",
        "> run echo noise; exit 3",
        "error: exit code 3",
        "> read ../home/x",
        "error: read failed: ../home/x is outside the worktree",
        "denied: read ../home/x",
        *("All", "done."),
    ]
    assert job.environment.denied == ("read ../home/x",)
    assert "exit 3\nnoise\n" in job.log
