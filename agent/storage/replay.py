"""A ring of experience on the training device, sampled without any read on the host."""

import torch
from torch import Tensor

from steadydream.behavior.agent import Agent
from steadydream.envs.images import IMAGE_SIDE
from steadydream.envs.spaces import Spaces
from steadydream.records import Batch, Rows
from steadydream.world.model import WorldModel

STRETCH, HELD_OUT_EVERY = 5, 10  # one stretch of five rows in every ten is held out from the ensemble and the plant
CANDIDATES = 16  # uniform draws, from which each sequence of a focused batch is drawn in turn
CHUNK_BYTES, REFRESH_LENGTH = 32_000_000, 512


def is_held_out(times: Tensor) -> Tensor:
    return times // STRETCH % HELD_OUT_EVERY == 1


class Replay:
    """One stream of rows for each env, all equally long, beside the model's latest memory at each row.

    A sequence follows one env. It may cross resets, which are flagged, but never the write head.
    """

    def __init__(self, length: int, envs: int, spaces: Spaces, memory_size: int, device: torch.device) -> None:
        def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.empty(length * envs, *shape, dtype=dtype, device=device)

        self.length, self.envs = length, envs
        self.rows = Rows(
            vector=empty(spaces.observation.size),
            image=empty(spaces.observation.channels, IMAGE_SIDE, IMAGE_SIDE, dtype=torch.uint8),
            action=empty(spaces.action.size),
            reward=empty(),
            first=empty(dtype=torch.bool),
            terminal=empty(dtype=torch.bool),
            legal=empty(sum(spaces.action.choices), dtype=torch.bool),
        )
        self.states = empty(memory_size, dtype=torch.float16)
        self.start = self.end = 0  # each stream holds the rows of times start to end - 1
        self._span = torch.zeros(2, dtype=torch.long, device=device)  # the same two, where a CUDA graph can see them

    @classmethod
    def for_agent(cls, agent: Agent, logged: int = 0) -> "Replay":
        """No larger than the run can fill after so many `logged` rows: at worst each step is followed by a reset."""
        config = agent.config
        length = min(config.replay.capacity // config.envs, logged + 2 * (config.steps // config.envs + 1))
        return cls(length, config.envs, agent.spaces, agent.world.rssm.memory_size, agent.device)

    def __len__(self) -> int:
        return self.end - self.start

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in (*self.rows, self.states))

    @property
    def chunk(self) -> int:
        """How many times of all streams are worth copying at once."""
        return max(1, CHUNK_BYTES * self.length // self.nbytes)

    def add(self, rows: Rows, memory: Tensor) -> None:
        """Append one row [envs, ...] to each stream."""
        slot = self.end % self.length * self.envs
        for store, values in zip((*self.rows, self.states), (*rows, memory), strict=True):
            if store.numel():  # most envs have no image or no mask
                store[slot : slot + self.envs] = values
        self._move_to(self.start, self.end + 1)

    def restore(self, rows: Rows, time: int) -> None:
        """Append saved rows [T, envs, ...] that began at `time`. Their states are zero until refreshed."""
        count = len(rows.first)
        kept = min(count, self.length)
        slots = self.slots(time + count - kept, time + count)
        for store, values in zip(self.rows, rows, strict=True):
            store[slots] = values[-kept:].to(store.device)
        self.states[slots] = 0
        self._move_to(self.start if len(self) else time, time + count)

    def clear(self, time: int) -> None:
        """Drop all rows. The next will be that of `time`."""
        self._move_to(time, time)

    def slots(self, start: int, end: int) -> Tensor:
        """Where the rows of times start to end - 1 lie, [T, envs]."""
        device = self.states.device
        return torch.arange(start, end, device=device)[:, None] % self.length * self.envs + torch.arange(
            self.envs, device=device
        )

    def read(self, slots: Tensor) -> Rows:
        return Rows(*(store[slots] for store in self.rows))

    def sample(self, batch: int, length: int, focus: float = 0.0, recency: float = 0.0) -> Batch:
        """Sequences, with a share `focus` drawn for their rarity. The replay must hold more than `length` rows.

        Their density grows as their index to the power `recency`. `Batch.weight` corrects for the focus only.
        """
        device, (start, end) = self.states.device, self._span.unbind()
        draws = torch.randint(2**62, (2, CANDIDATES * batch if focus else batch), device=device)
        offset_count, fractions = end - start - length, (draws[0].double() / 2**62) ** (1 / (1 + recency))
        offsets = (fractions * offset_count).long().minimum(offset_count - 1)
        times = start + offsets + torch.arange(length + 1, device=device)[:, None]
        slots, weight = times % self.length * self.envs + draws[1] % self.envs, torch.ones(batch, device=device)
        if focus:
            odds = 1 - focus + focus * self._rarity(slots[1:])
            marks = CANDIDATES * (torch.arange(batch, device=device) + torch.rand((), device=device))
            picks = torch.searchsorted(odds.cumsum(0)[:-1], marks)
            times, slots, weight = times[:, picks], slots[:, picks], 1 / odds[picks]
        return self.read_batch(times, slots, weight)

    def read_batch(self, times: Tensor, slots: Tensor, weight: Tensor) -> Batch:
        """The sequences at `times` and `slots`, both [T + 1, B]."""
        return Batch(self.read(slots), self.states[slots[0]].float(), is_held_out(times[1:]), slots[1:], weight)

    def refresh(self, slots: Tensor, memory: Tensor) -> None:
        """Cache newer states. Where sequences overlap all write the same one, or the result would depend on timing."""
        slots = slots.flatten()
        ordered, order = slots.sort(stable=True)
        chosen = order[torch.searchsorted(ordered, slots, right=True) - 1]
        self.states[slots] = memory.detach().flatten(0, -2)[chosen].half()

    @torch.no_grad()
    def recompute_states(self, world: WorldModel) -> None:
        """Cached states are not saved, as they change all the time. Filter many overlapping stretches at once."""
        length = min(REFRESH_LENGTH, len(self))
        warm_up = length // 4
        starts = [min(start, self.end - length) for start in range(self.start, self.end, max(1, length - warm_up))]
        together = max(1, self.chunk // 8 // REFRESH_LENGTH)
        # Backwards, so that each stretch's cold start is overwritten by the end of the one before it.
        for index in reversed(range(0, len(starts), together)):
            slots = torch.cat([self.slots(start, start + length) for start in starts[index : index + together]], 1)
            observed = world.observe(world.rssm.initial(slots.shape[1]), self.read(slots), sample=False)
            self.refresh(slots, observed.state.memory())

    def _rarity(self, slots: Tensor) -> Tensor:
        """Of each sequence's rewards and endings among those of all [T, B]. It averages 1."""
        events = torch.stack([self.rows.reward.take(slots), self.rows.terminal.take(slots).float()])
        events = events / events.abs().amax((1, 2), keepdim=True).clamp_min(1e-30)  # or a square could overflow
        rarity = (events - events.mean((1, 2), keepdim=True)).square().sum(1) + 1e-12
        return (rarity / rarity.mean(1, keepdim=True)).mean(0)

    def _move_to(self, start: int, end: int) -> None:
        self.start, self.end = max(start, end - self.length), end
        self._span[0].fill_(self.start)
        self._span[1].fill_(self.end)
