"""python -m benchmarks [NAME...] prints the table of docs/measurements.md."""

import sys

from benchmarks import (
    interfaces,
    isolation,
    latency,
    old_runs,
    reading,
    real_projects,
    scaling,
    throughput,
    workers,
)

_ALL = (
    throughput.chain,
    latency.fixed_cost,
    throughput.independent_chunks,
    throughput.fan_out,
    scaling.schedules,
    latency.large_repository,
    isolation.isolation,
    throughput.landing_together,
    interfaces.interfaces,
    latency.pick_up,
    old_runs.old_runs,
    reading.reading,
    reading.long_diff,
    latency.start_up,
    scaling.growth,
    scaling.backlog,
    workers.more_workers,
    real_projects.real_projects,
)

by_name = {benchmark.__name__: benchmark for benchmark in _ALL}
if unknown := set(sys.argv[1:]) - by_name.keys():
    sys.exit(f"no benchmark {', '.join(unknown)}; there are: {', '.join(by_name)}")
print("| work | measured | target | met |\n|---|---|---|---|")
for name in sys.argv[1:] or by_name:
    for row in by_name[name]():
        met = {True: "yes", False: "no", None: ""}[row.met]
        print(f"| {row.work} | {row.measured} | {row.target} | {met} |", flush=True)
