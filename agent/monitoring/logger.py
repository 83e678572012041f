"""metrics.jsonl and TensorBoard, kept in step."""

import io
import json
import re
import textwrap
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import Image
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

from steadydream import settings
from steadydream.config import Config
from steadydream.files import write_text

METRICS_NAME, OFFLINE_PREFIX = "metrics.jsonl", "offline/"
SIDE_BY_SIDE = {
    "Uncertainty and threshold": ["Multiline", ["gate/zeta", "gate/threshold"]],
    "Share of steps with the gate open": ["Multiline", ["gate/open_real", "gate/open_imagined"]],
    "Certified and measured contraction": ["Multiline", ["gate/lipschitz_bound", "gate/lipschitz_measured"]],
}


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """The records of a run, less a last line that a crash cut short."""
    path, records = folder / METRICS_NAME, []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with suppress(ValueError):
            records.append(json.loads(line))
    return records


def last_step(folder: Path) -> int:
    """How far a run has logged, from the end of its file alone."""
    with suppress(OSError, IndexError), (folder / METRICS_NAME).open("rb") as file:
        file.seek(max(0, file.seek(0, io.SEEK_END) - 8192))
        return int(re.findall(rb'"step": (\d+),', file.read())[-1])
    return 0


def _read_offline_points(run_directory: Path, update_count: int) -> list[tuple[int, str, float]]:
    """The update, tag and value of each point of the offline curves, up to `update_count`."""
    from tensorboard.backend.event_processing.event_accumulator import SCALARS, EventAccumulator

    events = EventAccumulator(str(run_directory), {SCALARS: 0}, purge_orphaned_data=False).Reload()
    tags = [tag for tag in events.Tags()[SCALARS] if tag.startswith(OFFLINE_PREFIX)]
    latest = {(each.step, tag): each.value for tag in tags for each in events.Scalars(tag)}
    return sorted((update, tag, value) for (update, tag), value in latest.items() if update <= update_count)


class Logger:
    """Continues after `step`, dropping whatever a lost stretch of the run logged beyond it. One line a step."""

    def __init__(self, folder: Path, config: Config, step: int, offline_updates: int = 0) -> None:
        records = [record for record in read_metrics(folder) if record["step"] <= step]
        write_text(folder / METRICS_NAME, "".join(json.dumps(record) + "\n" for record in records))
        self._file = (folder / METRICS_NAME).open("r+b")
        self._record: dict[str, Any] = records[-1] if records else {"step": None}
        self._record_offset = self._file.seek(0, io.SEEK_END) - (len(json.dumps(records[-1])) + 1 if records else 0)
        # TensorBoard purges every tag from purge_step on, also those that count updates, so these are written again.
        offline_points = _read_offline_points(folder, offline_updates) if offline_updates > step else []
        self._board = SummaryWriter(str(folder), purge_step=step + 1, flush_secs=10)
        for update, tag, value in offline_points:
            if update > step:
                self._board.add_scalar(tag, value, update)
        self._board.add_custom_scalars({"Gate": SIDE_BY_SIDE})
        # add_hparams would open a second event file, and TensorBoard stops reading a file once a newer one exists.
        flat = settings.flatten(config.model_dump())
        values = {
            name: value if isinstance(value, int | float | str) else json.dumps(value) for name, value in flat.items()
        }
        for summary in hparams(values, dict.fromkeys(["eval/return", "episode/return", "speed/ms_per_update"], 0)):
            self._board._get_file_writer().add_summary(summary)

    def scalars(self, step: int, values: dict[str, float]) -> None:
        """A tag keeps the first value that it is given at a step."""
        if step != self._record["step"]:
            self._record, self._record_offset = {"step": step}, self._file.seek(0, io.SEEK_END)
        for tag in values.keys() - self._record.keys():
            self._board.add_scalar(tag, values[tag], step)
        self._record |= values | self._record
        self._file.seek(self._record_offset)  # the line only grows, so it can be written over itself
        self._file.write(json.dumps(self._record).encode() + b"\n")
        self._file.flush()

    def log_offline(self, update: int, values: dict[str, float]) -> None:
        """For TensorBoard alone, by update and not by step."""
        for tag, value in values.items():
            self._board.add_scalar(OFFLINE_PREFIX + tag, value, update)

    def image(self, step: int, tag: str, encoded: bytes) -> None:
        """A PNG or a GIF. TensorBoard plays a GIF in an image summary; add_video needs an outdated moviepy."""
        width, height = Image.open(io.BytesIO(encoded)).size
        image = Summary.Image(height=height, width=width, colorspace=3, encoded_image_string=encoded)
        self._board._get_file_writer().add_summary(Summary(value=[Summary.Value(tag=tag, image=image)]), step)

    def text(self, step: int, tag: str, text: str) -> None:
        self._board.add_text(tag, textwrap.indent(text, "    "), step)  # indented, so that it is not read as Markdown

    def flush(self) -> None:
        self._board.flush()

    def close(self) -> None:
        self._file.close()
        self._board.close()
