"""The replay on disk: files that are written once, so a save costs only what is new."""

from pathlib import Path

import torch

from steadydream.errors import UsageError, warn
from steadydream.records import Rows
from steadydream.storage.checkpoint import read_tensors, write_tensors
from steadydream.storage.replay import Replay
from steadydream.world.model import WorldModel

Span = tuple[int, int]  # times from the first up to, not including, the second


class ReplayFiles:
    def __init__(self, folder: Path, replay: Replay) -> None:
        self.folder, self.replay = folder, replay
        self.spans: list[Span] = []

    def append_new(self) -> list[Span]:
        """Write the rows not yet on disk. Returns the spans that make up the replay now."""
        replay, stride = self.replay, self.replay.chunk
        self.folder.mkdir(exist_ok=True)
        spans = [span for span in self.spans if span[1] > replay.start]
        for start in range(spans[-1][1] if spans else replay.start, replay.end, stride):
            spans.append((start, min(start + stride, replay.end)))
            write_tensors(self._path(spans[-1]), replay.read(replay.slots(*spans[-1]))._asdict())
        return spans

    def commit(self, spans: list[Span]) -> None:
        """Once a checkpoint names `spans`, delete the files that neither it nor the one before it needs."""
        needed = {self._path(span) for span in (*self.spans, *spans)}
        for path in set(self.folder.glob("rows-*.pt*")) - needed:
            path.unlink()
        self.spans = spans

    def load(self, spans: list[Span], world: WorldModel) -> None:
        """Goes on without a file that is damaged or missing, and says so."""
        if spans and not self.folder.is_dir():
            raise UsageError(
                f"{self.folder} is missing; resuming needs the run's whole folder. "
                "To go on without its experience, make an empty folder of that name."
            )
        self.spans = spans
        if lost := [span for span in spans if not self._restore(span, span[0])]:
            self._close_gaps(lost)
        if len(self.replay):
            self.replay.recompute_states(world)

    def _restore(self, span: Span, time: int, after_gap: bool = False) -> bool:
        try:
            saved = read_tensors(self._path(span))
        except UsageError:
            return False
        all_legal = torch.ones(*saved["first"].shape, self.replay.rows.legal.shape[-1], dtype=torch.bool)
        rows = Rows(**{"legal": all_legal} | saved)  # format 2 stored no masks
        if after_gap:  # as if an episode began here
            rows.action[0], rows.reward[0], rows.first[0], rows.terminal[0] = 0, 0, True, False
        self.replay.restore(rows, time)
        return True

    def _close_gaps(self, lost: list[Span]) -> None:
        """Lay the sound rows out again, at new times, so that the next save writes them to new files."""
        replay, total = self.replay, self.spans[-1][1] - self.spans[0][0]
        replay.clear(self.spans[-1][1])
        for before, span in zip([None, *self.spans], self.spans, strict=False):
            if span not in lost:
                self._restore(span, replay.end, after_gap=before in lost)
        for span in lost:
            path, fate = self._path(span), "missing"
            if path.exists():
                kept = path.replace(path.with_name(f"damaged-{path.name}"))
                fate = f"damaged (it is kept as {kept.name})"
            warn(
                f"{path} is {fate}. The run goes on without those {(span[1] - span[0]) * replay.envs:,} "
                f"of its {total * replay.envs:,} stored observations; what it has learned from them stays."
            )

    def _path(self, span: Span) -> Path:
        return self.folder / f"rows-{span[0]:010d}-{span[1]:010d}.pt"
