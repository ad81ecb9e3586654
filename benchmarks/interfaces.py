"""The same task through each interface, in a small repository and in a large one."""

import re
import secrets
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import httpx

from benchmarks.rig import Rig, Row, medians, rig, timed

_ROUNDS = 5
_AGENT = """case $CYBERINE_ROLE in
    review) echo VERDICT: approve ;;
    *) echo 1 > "$CYBERINE_RUN.txt"; cyberine check ;;
esac"""
_PROGRAM = """\
import asyncio
from cyberined import Client, Request

async def main():
    client = await Client.open(".")
    assert (await client.run(Request.of("Task"))).landed

asyncio.run(main())
"""


@contextmanager
def web_page(bench: Rig) -> Iterator[str]:
    """Serve the page, and give its link."""
    with subprocess.Popen(
        ["cyberine", "web"], cwd=bench.path, env=bench.env, text=True,
        stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL,
    ) as web:  # fmt: skip
        assert web.stdout
        try:
            yield web.stdout.readline().strip()
        finally:
            web.terminate()


def signed_in(link: str) -> httpx.Client:
    base, _, secret = link.partition("/#link=")
    headers = {"origin": base.rpartition("/")[0], "authorization": secret}
    http = httpx.Client(base_url=base, headers=headers, trust_env=False, timeout=60)
    http.headers["authorization"] = http.post("/session").json()
    return http


def _through_the_page(bench: Rig, http: httpx.Client) -> float:
    repository = re.findall(r'<option value="(\w+)"', http.get("/new").text)[0]
    # The page takes a form with the same nonce for a repetition, and starts no run for it.
    form = {"repository": repository, "task": "Task", "nonce": secrets.token_hex(8)}

    def land() -> None:
        address = http.post("/runs", json=form).raise_for_status().json()["path"]
        assert bench.wait_for(address.rpartition("/")[2])["merge"] == "merged"

    return timed(land)


def _times(files: int) -> list[float]:
    with rig() as bench:
        bench.write_files(files, lines=1)
        bench.configure(_AGENT, top='roles.review = "agent"')
        bench.sh("git gc -q")
        with bench.daemon(), web_page(bench) as link:
            bench.landing_time()  # which makes the worktrees
            return medians(
                _ROUNDS,
                bench.landing_time,
                partial(timed, partial(bench.run, "cyberine", "run", "Task")),
                partial(timed, partial(bench.run, sys.executable, "-c", _PROGRAM)),
                partial(_through_the_page, bench, signed_in(link)),
                partial(timed, partial(bench.run, "cyberine", "check")),
            )


def interfaces() -> Iterator[Row]:
    ways = ("a push", "`cyberine run`", "the Python API", "the web page")
    works = (*(f"a task through {way}" for way in ways), "`cyberine check` in the checkout")
    for work, small, large in zip(works, _times(10), _times(10_000), strict=True):
        yield Row(work, f"{small:.2f} s in 10 files; {large:.2f} s in 10,000", "", None)
