"""Throughput with 1, 2 and 4 Temporal workers, all on this machine."""

import socket
from collections.abc import Iterator
from contextlib import ExitStack

from benchmarks.rig import Row, plan_trailer, rig

_CHUNKS, _SECONDS, _SLOTS = 32, 5, 2


def _swarm(workers: int) -> float:
    with rig() as bench, ExitStack() as running:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        bench.sh("git init -q --bare ../remote.git")
        bench.write(
            bench.root / ".config/cyberine/cyberine.toml",
            f"[limits]\nagents = {_SLOTS}\n"
            f'[temporal]\naddress = "127.0.0.1:{port}"\nremote = "{bench.root}/remote.git"\n',
        )
        work = f'sleep {_SECONDS}; echo done > "$CYBERINE_CHUNK.txt"'
        bench.configure(work, swarm=f"lanes = {_CHUNKS // 2}")
        server = ("temporal", "server", "start-dev", "--headless", "--ip=127.0.0.1")
        running.enter_context(bench.service(*server, f"--port={port}", ready="Server:"))
        for number in range(workers):
            own = {"XDG_STATE_HOME": f"{bench.root}/worker-{number}"}
            running.enter_context(bench.service("cyberine", "worker", ready="serving", **own))
        running.enter_context(bench.daemon())
        return bench.landing_time(plan_trailer(*((f"c{n}", []) for n in range(_CHUNKS))))


def more_workers() -> Iterator[Row]:
    one, two, four = map(_swarm, (1, 2, 4))
    yield Row(
        f"{_CHUNKS} chunks of {_SECONDS} s on 1, 2 and 4 workers of {_SLOTS} slots (one round)",
        f"{one:.1f} s; {two:.1f} s: {one / two:.2f}x; {four:.1f} s: {one / four:.2f}x",
        "at least 3.2x at 4",
        one / four >= 3.2,
    )
