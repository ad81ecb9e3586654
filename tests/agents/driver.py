"""Runs one job in the present repository as a run's driver would, and prints its result.

    python -m tests.agents.driver [JOB_SPEC]

With no job, it prints the results that a dead driver has left.
"""

import asyncio
import sys
from pathlib import Path

from cyberined.config.files import read_user_settings
from cyberined.git.repository import Repository
from cyberined.model.names import RunId
from cyberined.model.steps import JobResult, JobSpec, StepId
from cyberined.system.interpreter import collect_garbage_less_often
from cyberined.workers.local import LocalWorker


async def _print(_: StepId, job: JobResult) -> None:
    print(job.model_dump_json())


async def _main() -> None:
    spec = JobSpec.model_validate_json(sys.argv[1]) if sys.argv[1:] else None
    repo, run = await Repository.discover(Path.cwd()), spec.step_id.run if spec else RunId("r")
    worker = LocalWorker(repo, read_user_settings().user_only, 4, run)
    await (worker.run_job(spec, _print) if spec else worker.recover(_print))


if __name__ == "__main__":
    collect_garbage_less_often()
    asyncio.run(_main())
