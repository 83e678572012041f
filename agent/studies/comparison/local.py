"""Running a comparison's jobs on this machine."""

import os
import signal
import warnings
from collections import deque
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress

import joblib
import torch
from joblib.externals.loky import ProcessPoolExecutor

from steadydream.config import Config
from steadydream.envs.spaces import Spaces
from steadydream.errors import Interrupted
from steadydream.preflight import memory
from steadydream.preflight.plan import pick_device
from steadydream.studies.comparison.jobs import STOPPED, Job
from steadydream.studies.shared.workers import prepare_worker

ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")
WORKER_BYTES = {"cpu": 600_000_000, "cuda": 1_500_000_000}  # what a worker takes before it holds a run
CUDA_HOST_BYTES = 2_500_000_000  # of the host's memory, for a worker that has loaded CUDA's libraries


def plan_workers(runs: list[tuple[Config, Spaces]], jobs: int | None) -> list[str]:
    """A device for each worker. By default one worker a core, as far as memory allows, dealt out over the GPUs."""
    name = runs[0][0].device
    device = pick_device(name)
    largest = max(memory.require(config, spaces, device) for config, spaces in runs)
    devices = (
        [f"cuda:{index}" for index in range(torch.cuda.device_count())] if str(device) == "cuda" else [str(device)]
    )
    fitting = sum(memory.available(torch.device(each)) // (largest + WORKER_BYTES[device.type]) for each in devices)
    if device.type == "cuda":
        fitting = min(fitting, memory.available(torch.device("cpu")) // CUDA_HOST_BYTES)
    count = jobs or max(1, min(joblib.cpu_count(), fitting))
    return [devices[index % len(devices)] for index in range(count)]


class Worker:
    """A process with a pool to itself, so that a crash costs one job and not its neighbours."""

    def __init__(self, device: str) -> None:
        self.device = device
        # The pool warns when it replaces a process whose memory has grown, though no job is lost.
        warnings.filterwarnings("ignore", "A worker stopped while some jobs", UserWarning, r"joblib\.externals\.loky")
        self.pool = ProcessPoolExecutor(1, initializer=prepare_worker, initargs=(os.getpid(),), env=ONE_THREAD)

    def start(self, job: Job) -> Future[None]:
        self.pid = self.pool.submit(os.getpid)  # for each job, as the pool replaces a process whose memory has grown
        return self.pool.submit(job, self.device)


class LocalRunner:
    def __init__(self, jobs: list[Job], devices: list[str]) -> None:
        self._waiting = deque(jobs)
        self._idle = [Worker(device) for device in devices[: len(jobs)]]
        self._running: dict[Future[None], tuple[Job, Worker]] = {}

    def active(self) -> list[Job]:
        """Wait a moment, start what can start, and return the jobs under way: none once all have ended."""
        for future in wait(self._running, timeout=0.5, return_when=FIRST_COMPLETED).done:
            job, worker = self._running.pop(future)
            if isinstance(error := future.exception(), Interrupted):  # Ctrl-C reaches the workers too
                self._idle.append(worker)
                raise Interrupted(error.signum, STOPPED)
            if error:
                job.fail(f"its process died ({type(error).__name__}), as after a crash in the env or a lack of memory")
                worker.pool.shutdown(kill_workers=True)
                worker = Worker(worker.device)
            self._idle.append(worker)
        while self._idle and self._waiting:
            job, worker = self._waiting.popleft(), self._idle.pop()
            self._running[worker.start(job)] = job, worker
        return [job for job, _ in self._running.values()]

    def close(self) -> None:
        """Ask the jobs under way to save and stop, and wait for them."""
        busy = [worker for _, worker in self._running.values()]
        for worker in busy:
            if not worker.pid.exception():
                with suppress(ProcessLookupError):
                    os.kill(worker.pid.result(), signal.SIGTERM)
        for worker in busy + self._idle:
            worker.pool.shutdown()
