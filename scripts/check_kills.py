"""Kills a run 20 times with SIGKILL, every other time while it is saving, and resumes it each time."""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from steadydream.monitoring.logger import last_step, read_metrics
from steadydream.storage import checkpoint

COMMAND = [sys.executable, "-m", "steadydream"]
KILLS, SAVE_SECONDS = 20, 1.0


def kill_once(words: list[str], folder: Path, while_saving: bool, delay: float) -> tuple[float, bool]:
    """Returns the seconds of logged training that were lost, and whether a file was being written."""
    reached, old = last_step(folder), {path: path.stat().st_mtime_ns for path in folder.rglob("*.partial")}

    def writing() -> bool:
        try:
            return any(old.get(path) != path.stat().st_mtime_ns for path in folder.rglob("*.pt.partial"))
        except FileNotFoundError:
            return False

    process = subprocess.Popen([*COMMAND, *words], stderr=subprocess.DEVNULL)
    while last_step(folder) <= reached:
        if process.poll() is not None:
            sys.exit(f"`steadydream {' '.join(words)}` ended with status {process.returncode}")
        time.sleep(0.05)
    time.sleep(delay)
    while while_saving and not writing():
        pass
    time.sleep(delay / 200)  # a save takes some milliseconds, and writes three files
    process.kill()
    process.wait()
    saved = checkpoint.load(folder).training["counters"]["seconds"]
    logged = max(record.get("progress/seconds", 0) for record in read_metrics(folder))
    return max(0, logged - saved), writing()


def main() -> int:
    rng, folder = random.Random(0), Path(tempfile.mkdtemp(), "run")
    words = ["train", "Pendulum-v1", "--steps", "1e5", "--logdir", str(folder), "--log.every", "5"]
    words += ["--log.save_seconds", str(SAVE_SECONDS)]
    results = []
    for index in range(KILLS):
        results.append(kill_once(words, folder, index % 2 == 1, rng.uniform(0, 2 * SAVE_SECONDS)))
        words = ["resume", str(folder)]
    total = last_step(folder) + 100
    subprocess.run([*COMMAND, *words, "--steps", str(total)], check=True, stderr=subprocess.DEVNULL)
    steps = [record["step"] for record in read_metrics(folder)]
    lost, in_order = max(seconds for seconds, _ in results), steps == sorted(set(steps))
    print(f"{KILLS} kills, {sum(writing for _, writing in results)} with a file half written; every resume worked")
    print(f"most training lost: {lost:.2f} s, with a save every {SAVE_SECONDS} s; no step logged twice: {in_order}")
    return int(lost > 1.1 * SAVE_SECONDS or not in_order)


if __name__ == "__main__":
    sys.exit(main())
