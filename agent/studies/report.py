"""`report`: the report of whichever study a folder holds."""

from pathlib import Path

from steadydream.studies.comparison.report import Comparison, report_comparison, report_suite
from steadydream.studies.comparison.results import load_results
from steadydream.studies.comparison.suite import SUITE_NAME
from steadydream.studies.stability.report import Stability, report_stability
from steadydream.studies.stability.results import DESIGN_NAME


def report(logdir: str | Path) -> Comparison | Stability:
    """Write the report of a comparison or a stability study from its runs, finished or not."""
    folder = Path(logdir).expanduser()
    if (folder / DESIGN_NAME).exists():
        return report_stability(folder)
    if (folder / SUITE_NAME).exists():
        return report_suite(folder)
    return report_comparison(folder, load_results(folder))
