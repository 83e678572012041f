"""What a run is when it has finished."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path

from steadydream.evaluation.episodes import Evaluation
from steadydream.files import write_text

SUMMARY_NAME = "summary.json"


@dataclass(frozen=True)
class Run:
    """A finished run. `summary.json` holds the same, and exists only while the run is finished."""

    logdir: Path
    steps: int
    updates: int
    seconds: float
    ms_per_update: float | None
    evaluation: Evaluation | None
    """None if `eval.episodes` is 0."""
    open_loop_error: list[float]
    gate_open: list[float]
    envs: dict[int, str] = field(default_factory=dict)
    """The name of each env that the run has trained on, by the step from which it did."""

    def write(self) -> None:
        fields = {name: value for name, value in dataclasses.asdict(self).items() if name != "logdir"}
        write_text(self.logdir / SUMMARY_NAME, json.dumps(fields))

    @classmethod
    def read(cls, logdir: Path) -> "Run":
        fields = json.loads((logdir / SUMMARY_NAME).read_bytes())
        evaluation = fields["evaluation"] and Evaluation(**fields["evaluation"])
        envs = {int(step): name for step, name in fields.get("envs", {}).items()}
        return cls(**fields | {"logdir": logdir, "evaluation": evaluation, "envs": envs})
