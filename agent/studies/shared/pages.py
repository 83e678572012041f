"""What every report is made of: tables in the terminal, and a page that holds its own images."""

import base64
import csv
import io
import math
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from steadydream.files import atomic, write_text
from steadydream.studies.shared.statistics import Estimate

REPORT_NAME = "report.html"
STYLE: dict[Any, Any] = {  # of the figures
    "text.parse_math": False,  # a dollar sign in a user's value is text
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "axes.titlesize": 11,
    "legend.frameon": False,
}
Table = list[list[str]]  # the first row is the header


def write_report(
    folder: Path, template: str, images: dict[str, bytes], rows: list[dict[str, Any]], context: dict[str, Any]
) -> None:
    for name, image in images.items():
        with atomic(folder / f"{name}.png") as file:
            file.write(image)
    write_text(folder / "results.csv", _csv(rows))
    write_page(folder / REPORT_NAME, template, images, context)


def write_page(path: Path, template: str, images: dict[str, bytes], context: dict[str, Any]) -> None:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("steadydream.studies"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    sources = {
        name: f"data:image/{'gif' if image.startswith(b'GIF') else 'png'};base64,{base64.b64encode(image).decode()}"
        for name, image in images.items()
    }
    write_text(path, templates.get_template(template).render(images=sources, **context))


def paragraphs(*blocks: list[str]) -> str:
    return "\n\n".join("\n".join(lines) for lines in blocks if lines)


def _csv(rows: list[dict[str, Any]]) -> str:
    def as_text(value: Any) -> Any:  # or a spreadsheet would run it as a formula
        return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value

    text = io.StringIO()
    csv.writer(text).writerows([rows[0], *(map(as_text, row.values()) for row in rows)])
    return text.getvalue()


def align(table: Table) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table] if len(table) > 1 else []


def interval(estimate: Estimate | None, digits: int = 4) -> str:
    if estimate is None:
        return "-"
    value, low, high = (number(float(each), digits) for each in estimate)
    return value if np.isnan(estimate.low) else f"{value} [{low}, {high}]"


def number(value: float, digits: int = 4) -> str:
    return "-" if math.isnan(value) else f"{value:,.0f}" if abs(value) >= 10**digits else f"{value:.{digits}g}"
