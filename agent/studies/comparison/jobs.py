"""One run of a comparison, as a worker carries it out. Calling it again continues it."""

from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from steadydream import api, errors, settings
from steadydream.envs.sources import Source
from steadydream.files import write_text
from steadydream.monitoring.summary import SUMMARY_NAME
from steadydream.storage import checkpoint
from steadydream.storage.migration import complete_settings, upgrade_settings
from steadydream.studies.comparison.design import PLACEMENT, Cell
from steadydream.transition.cores import CoreSource, is_same_core

FAILURE_NAME = "failure.txt"
STOPPED = "stopped and saved. The same command continues the comparison."


@dataclass(frozen=True)
class Job:
    cell: Cell
    folder: Path
    env: Source
    core: CoreSource

    def __call__(self, device: str | None = None) -> None:
        chosen: settings.Flat = self.cell.settings | ({"device": device} if device else {})
        chosen = {name: value for name, value in chosen.items() if name != "env" and not _is_open(name, value)}
        chosen["core"] = self.core
        self.folder.mkdir(exist_ok=True)
        with FileLock(self.folder / ".job.lock"):  # waits for a worker that outlived an earlier command
            try:
                if self.finished():
                    return
                if (self.folder / checkpoint.NAME).exists():
                    api.resume(self.folder, env=self.env, progress=False, **chosen)
                else:
                    api.train(self.env, logdir=self.folder, progress=False, **chosen)
            except Exception as error:  # whatever went wrong, the other runs go on and the report names this one
                self.fail(errors.reason(error))

    def finished(self) -> bool:
        return (self.folder / SUMMARY_NAME).exists()

    def ended(self) -> bool:
        return self.finished() or (self.folder / FAILURE_NAME).exists()

    def fail(self, reason: str) -> None:
        self.folder.mkdir(exist_ok=True)
        write_text(self.folder / FAILURE_NAME, reason)


def mismatch(cell: Cell, folder: Path) -> str | None:
    """How the run in `folder` departs from the cell's settings, as it would after a `resume` with flags."""
    if not (folder / settings.FILE_NAME).exists():
        return None
    written = settings.read(folder / settings.FILE_NAME)
    found = settings.build(complete_settings(written if "action_masks" in written else upgrade_settings(written)))
    for name, (wanted, actual) in settings.differences(cell.config(), found).items():
        moved = name == "core" and is_same_core(wanted, actual)
        if name not in PLACEMENT and not _is_open(name, wanted) and not moved:
            return f"{name} is {actual!r} in this run, not {wanted!r}"
    return None


def _is_open(name: str, value: object) -> bool:
    """Whether each run settles this setting for itself, from its own env."""
    return name == "action_masks" and value is None
