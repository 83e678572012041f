"""Running a comparison's jobs on a Slurm cluster, through submitit."""

import subprocess
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from steadydream.errors import Interrupted, UsageError
from steadydream.studies.comparison.jobs import Job

DEFAULTS: dict[str, Any] = {"name": "steadydream", "timeout_min": 60, "cpus_per_task": 1}
LONGEST_ARRAY = 1_000  # Slurm's default MaxArraySize
MOST_TIMEOUTS = 100
QUEUE_SECONDS = 10


class RequeueableJob:
    def __init__(self, job: Job) -> None:
        self.job = job

    def __call__(self) -> None:
        try:
            self.job()
        except Interrupted as stop:  # leave no result: Slurm may start this job again
            raise SystemExit(128 + stop.signum) from None

    def checkpoint(self) -> Any:
        """submitit calls this near the time limit, and requeues what it returns."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


def make_executor(folder: Path, options: Mapping[str, Any]) -> Any:
    """`options` are submitit's own, and `cluster=local` for its stand-in that needs no Slurm."""
    try:
        import submitit
    except ModuleNotFoundError as error:
        raise UsageError("Slurm needs submitit: run `pip install submitit`, or install the slurm extra") from error
    parameters = DEFAULTS | dict(options)
    try:
        cluster = parameters.pop("cluster", "slurm")
        executor = submitit.AutoExecutor(folder / ".slurm", cluster=cluster, slurm_max_num_timeout=MOST_TIMEOUTS)
        executor.update_parameters(**parameters)
    except (RuntimeError, NameError, ValueError, AssertionError) as error:
        raise UsageError(f"cannot use Slurm: {' '.join(str(error).split())}") from error
    return executor


class SlurmRunner:
    def __init__(self, jobs: list[Job], executor: Any) -> None:
        self._open: list[tuple[Job, Any]] = []
        self._on_slurm, self._queue_read_at = executor.cluster == "slurm", time.monotonic()
        try:
            for start in range(0, len(jobs), LONGEST_ARRAY):
                array = jobs[start : start + LONGEST_ARRAY]
                self._open += zip(array, executor.submit_array([RequeueableJob(job) for job in array]), strict=True)
        except (RuntimeError, TypeError) as error:
            self.close()
            raise UsageError(f"Slurm refused the jobs: {' '.join(str(error).split())}") from error

    def active(self) -> list[Job]:
        """Wait a moment, and return the jobs that are queued or under way: none once all have ended."""
        time.sleep(1)
        queued, still_open = self._queued(), []
        for job, handle in self._open:
            left = handle.done() if not self._on_slurm else queued is not None and handle.job_id not in queued
            if not left:
                still_open.append((job, handle))
            elif not job.ended():
                job.fail(
                    f"Slurm job {handle.job_id} ended before the run did; its logs are in the study's .slurm folder"
                )
        self._open = still_open
        return [job for job, _ in still_open]

    def close(self) -> None:
        """Cancel what is left. Running jobs save first."""
        if self._on_slurm and self._open:
            subprocess.run(["scancel", *{handle.job_id.partition("_")[0] for _, handle in self._open}], check=False)
        elif not self._on_slurm:
            for _, handle in self._open:
                handle.cancel(check=False)

    def _queued(self) -> set[str] | None:
        """The ids in the queue, or None if it was not read now. submitit's own view needs Slurm's accounting."""
        if not self._on_slurm or time.monotonic() - self._queue_read_at < QUEUE_SECONDS:
            return None
        self._queue_read_at = time.monotonic()
        result = subprocess.run(
            ["squeue", "--me", "--all", "--array", "--noheader", "--format=%i"], capture_output=True, text=True
        )
        return None if result.returncode else set(result.stdout.split())
