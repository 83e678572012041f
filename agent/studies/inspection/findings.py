"""What `inspect` found, as fields and in words."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from steadydream.evaluation.diagnostics import DEPTH, LOGGED_DEPTHS
from steadydream.studies.inspection.sensitivity import Sensitivity
from steadydream.studies.shared.pages import Table, align, number, paragraphs

FEW_DECISIONS, MOST_LISTED = 500, 4


@dataclass(frozen=True)
class Inspection:
    """Depths count decisions. Curves start at depth 1."""

    page: Path | None
    """None if the checkpoint's folder cannot be written to."""
    env: str
    core: str
    horizon: int
    trusted_horizon: int
    """The open-loop error stays below a tenth of the observation's variance up to this depth."""
    open_loop_error: list[float]
    gate_open_real: float | None
    gate_open: list[float]
    certificate: dict[str, float] | None
    bounds: dict[str, Any]
    """On each entry of an imagined `s` and `history`; and the range of each continuous one of the `observation`."""
    sensitivity: Sensitivity | None
    steps: int
    """Those that the env made."""
    decisions: int
    """The fresh ones that the errors rest on."""

    def as_dict(self) -> dict[str, Any]:
        page, push = self.page and str(self.page), self.sensitivity and self.sensitivity._asdict()
        return vars(self) | {"page": page, "sensitivity": push}

    def findings(self) -> list[str]:
        more = " or more (the deepest measured)" if self.trusted_horizon == len(self.open_loop_error) else ""
        unit = "decision" if self.trusted_horizon == 1 else "decisions"
        lines = [f"Trusted horizon: {self.trusted_horizon} {unit}{more}. This run imagines {self.horizon}."]
        if self.decisions < FEW_DECISIONS:
            lines.append(
                f"That rests on only {self.decisions} fresh decisions, and may be several times too high or low."
            )
        lines += [*self._certificate_lines(), self._bounds_line()]
        if self.gate_open_real is not None:
            lines.append(f"The uncertainty is above its threshold on {self.gate_open_real:.1%} of fresh real steps.")
        return lines + self._push_lines()

    def _push_lines(self) -> list[str]:
        if not (push := self.sensitivity):
            return [
                "A push could not be followed: the episodes or the budget of steps are too short for it, "
                "episodes do not repeat from a seed, or it leaves no trace in time."
            ]
        rates = f"{push.real_rate:.3f} a decision in the env, and by {push.dreamt_rate:.3f} in a dream"
        lines = [f"Where this policy takes the system, a small push is multiplied by {rates}."]
        if push.dead_time:
            lines.append(f"The env shows it after a dead time of {push.dead_time} decisions.")
        ends = f"{push.real_gap[-1]:.2g} in the env, and {push.dreamt_gap[-1]:.2g} in the dream"
        return [*lines, f"After {len(push.real_gap)} decisions, the gap is {ends}."]

    def _certificate_lines(self) -> list[str]:
        proof = self.certificate
        if not proof:
            return [f"Certificate: none, as the {self.core} core promises nothing."]
        if not proof.keys() >= {"lipschitz_bound", "lipschitz_measured", "rho"}:
            stated = ", ".join(f"{name} {value:.4g}" for name, value in proof.items())
            return [f"Certificate, as the {self.core} core states it: {stated}."]
        lines = [
            f"Certificate: the nominal branch scales a gap in h by at most {proof['lipschitz_bound']:.4g}; "
            f"the most measured is {proof['lipschitz_measured']:.4g}. This says nothing of whole rollouts."
        ]
        if "h_bound" in proof:
            lines.append(f"|next h| <= {proof['c0']:.3g} + {proof['c1']:.3g} |h|, so |h| <= {proof['h_bound']:.4g}.")
        return lines

    def _bounds_line(self) -> str:
        ranges = [f"{name} {low:.6g} to {high:.6g}" for name, (low, high) in self.bounds["observation"].items()]
        listing = ", ".join(ranges[:MOST_LISTED] + ["..."] * (len(ranges) > MOST_LISTED))
        line = f"At any depth, no entry of an imagined s exceeds {self.bounds['s']:.3g}."
        return f"{line} In the env's units: {listing}." if ranges else line

    def table(self) -> Table:
        table = [["depth", "open-loop error", "gate open"]]
        for depth in sorted({*LOGGED_DEPTHS, min(self.horizon, DEPTH)}):
            error = number(self.open_loop_error[depth - 1], 2) if depth <= len(self.open_loop_error) else "-"
            table.append([str(depth), error, f"{self.gate_open[depth - 1]:.0%}" if self.gate_open else "-"])
        return table

    def __str__(self) -> str:
        page = self.page or "none, as it could not be written beside the checkpoint. Inspect a copy to get one."
        return paragraphs(self.findings(), align(self.table()), [f"Page: {page}"])
