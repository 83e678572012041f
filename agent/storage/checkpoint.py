"""The checkpoint's format. Files hold tensors and plain data only, and loading never runs code from them."""

import shutil
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import torch

from steadydream import settings
from steadydream.behavior.agent import Agent
from steadydream.config import Config
from steadydream.envs.spaces import Spaces
from steadydream.errors import UsageError
from steadydream.files import atomic
from steadydream.modes import default_modes
from steadydream.storage.migration import FORMAT, OLDEST_FORMAT, upgrade_checkpoint
from steadydream.transition.cores import Core

NAME, PREVIOUS_NAME, BEST_NAME = "checkpoint.pt", "checkpoint.previous.pt", "best.pt"
STORED_FIELDS = ("config", "spaces", "policy", "training", "format")


class Checkpoint(NamedTuple):
    config: Config
    spaces: Spaces
    policy: dict[str, torch.Tensor]  # the averaged weights, which evaluate and act
    training: dict[str, Any]  # all else that resuming needs
    format: int = FORMAT  # in which it was stored
    stored_settings: settings.Flat | None = None  # as that format held them; never written

    @property
    def steps(self) -> int:
        return int(self.training["counters"]["steps"])

    @property
    def masks_observed(self) -> bool | None:
        """Whether the env has given an action mask. None if the run has never stepped it."""
        flag: bool | None = self.training.get("masks_observed", False if self.steps else None)
        return flag

    @default_modes()
    def make_agent(self, core: Core | None = None, config: Config | None = None) -> Agent:
        """`core` is needed if the run's is a user's own."""
        with torch.random.fork_rng(devices=[]):  # the initial weights are thrown away, and cost the caller no draws
            agent = Agent(config or self.config, self.spaces, core)
        load_weights(agent, self.policy)
        return agent.eval()


def load_weights(agent: Agent, weights: dict[str, torch.Tensor]) -> None:
    try:
        agent.load_state_dict(weights)
    except RuntimeError as error:
        detail = str(error).splitlines()[1].strip()
        raise UsageError(f"the saved weights do not fit the core {agent.config.core} as it is now. {detail}") from error


def save(folder: Path, checkpoint: Checkpoint) -> None:
    path = folder / NAME
    if path.exists():
        _copy_file(path, folder / PREVIOUS_NAME)
    _write(path, checkpoint)


def keep_original(run_directory: Path, saved: Checkpoint) -> None:
    """Copy a checkpoint of an earlier format, which saving would replace with one that its version cannot read."""
    if saved.format < FORMAT:
        _copy_file(run_directory / NAME, run_directory / f"checkpoint.format{saved.format}.pt")


def _copy_file(source: Path, destination: Path) -> None:
    with source.open("rb") as original, atomic(destination) as copy:
        shutil.copyfileobj(original, copy)


def save_best(
    folder: Path,
    config: Config,
    spaces: Spaces,
    policy: dict[str, torch.Tensor],
    steps: int,
    score: float,
    masks_observed: bool | None,
) -> None:
    """Enough to evaluate and to act, but not to resume."""
    training = {"counters": {"steps": steps}, "score": score, "masks_observed": masks_observed}
    _write(folder / BEST_NAME, Checkpoint(config, spaces, policy, training))


def _write(path: Path, checkpoint: Checkpoint) -> None:
    plain = {"config": checkpoint.config.model_dump(), "spaces": checkpoint.spaces.describe()}
    write_tensors(path, {name: getattr(checkpoint, name) for name in STORED_FIELDS} | plain)


def load(folder_or_file: str | Path) -> Checkpoint:
    path = Path(folder_or_file).expanduser()
    path = path / NAME if path.is_dir() else path
    if not path.is_file():
        raise UsageError(f"{path} does not exist; give a run's folder or its {NAME}")
    previous = path.with_name(PREVIOUS_NAME)
    data = read_tensors(
        path,
        f" The save before it is {previous}: copy that over it." if path.name == NAME and previous.exists() else "",
    )
    if not isinstance(data, dict) or not data.keys() >= set(STORED_FIELDS):
        raise UsageError(f"{path} is not a steadydream checkpoint")
    if data["format"] not in range(OLDEST_FORMAT, FORMAT + 1):
        remedy = "train it again, or use steadydream 0.1" if data["format"] == 1 else "upgrade steadydream"
        raise UsageError(
            f"{path} has format {data['format']}, and this version reads {OLDEST_FORMAT} to {FORMAT}; {remedy}"
        )
    data = upgrade_checkpoint(data)
    config, spaces = settings.build(data["config"]), Spaces.rebuild(data["spaces"])
    return Checkpoint(config, spaces, data["policy"], data["training"], data["format"], data["stored_settings"])


def write_tensors(path: Path, data: dict[str, Any]) -> None:
    with atomic(path) as file:
        torch.save(data, file)


def read_tensors(path: Path, advice: str = "") -> Any:
    try:
        with zipfile.ZipFile(path) as archive:  # torch writes checksums, but does not check them
            if archive.testzip():
                raise ValueError("a checksum does not match")
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # damage can surface as almost any error
        reason = str(error).partition("\n")[0].partition(". ")[0]
        raise UsageError(f"{path} is damaged, or is not from steadydream ({reason}).{advice}") from error
