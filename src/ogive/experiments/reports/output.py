"""Rendering of a report as an HTML page, a CSV file and tables in the terminal."""

import csv
import io
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from rich import box
from rich.console import Console
from rich.table import Column, Table

import ogive
from ogive.core.disk import check_writable, translate_write_errors, write_file
from ogive.core.errors import OgiveError
from ogive.evaluation.estimates import Estimate
from ogive.experiments.reports import charts, text
from ogive.experiments.reports.groups import Group, ScoreRow, find_differing_keys
from ogive.experiments.reports.logged_runs import is_run_directory
from ogive.experiments.reports.report import Report
from ogive.logging.csv_logs import escape_formula

PIPED_WIDTH = 200
COLUMNS = (
    *("table", "environment", "agent", "versus", "folder", "seed", "runs", "steps"),
    *("measure", "value", "low", "high", "note"),
)
HEADER = ",".join(COLUMNS)


def validate_page_path(out: Path, runs: Sequence[Path]) -> Path:
    """Validate `out`. Return it as an absolute path, since a simulator may call `chdir`."""
    check_writable(out)
    with translate_write_errors(out):
        if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
            raise OgiveError(f"--out names the page, so it must be an .html file, not {out}.")
        directory, csv_path = out.parent.resolve(), out.with_suffix(".csv")
        is_inside_run = any(directory.is_relative_to(run.resolve()) for run in runs)
        if is_run_directory(directory) or is_inside_run:
            raise OgiveError(
                f"{out} is in a run directory, which a report never modifies. Pass another --out."
            )
        if csv_path.exists():
            with csv_path.open(errors="replace") as file:
                first_line = file.readline(3 * len(HEADER)).strip()
            if first_line and not first_line.replace('"', "").endswith(HEADER):
                raise OgiveError(
                    f"The tables would replace {csv_path}, which is not from a report. Move it, or "
                    "pass another --out."
                )
    return directory / out.name


def write_report(report: Report, page: Path) -> None:
    html, tables = render_html(report), render_csv(report)
    write_file(page, html)
    write_file(page.with_suffix(".csv"), tables)


def render_html(report: Report) -> str:
    """Render `report` as a self-contained page with no scripts."""
    templates = Environment(
        loader=PackageLoader("ogive.experiments.reports"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    rules = [name for comparison in report.beside_rules for name in comparison.rules]
    lines = charts.assign_line_styles([group for _, group in report.groups], rules)
    templates.globals |= {"text": text, "charts": charts, "lines": lines}
    templates.globals["percent"] = lambda fraction: round(100 * fraction, 1)
    templates.filters |= {
        "headings": _get_headings,
        "ruler": _make_percent_scale,
        "differing": find_differing_keys,
    }
    templates.filters["info_means"] = _compute_info_means
    templates.filters["commas"] = "{:,}".format
    return templates.get_template("page.html").render(report=report, version=ogive.__version__)


def render_csv(report: Report) -> str:
    """Render every table of `report`, with one value in each row."""
    file = io.StringIO()
    writer = csv.DictWriter(file, COLUMNS, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writeheader()
    for table, labels, metrics in _generate_records(report):
        for measure, value in metrics.items():
            row = {"table": table, **labels, "measure": measure.lower()}
            row |= value.as_dict() if isinstance(value, Estimate) else {"value": value}
            writer.writerow({name: _format_cell(cell) for name, cell in row.items()})
    return file.getvalue()


def print_report(report: Report) -> None:
    tables = [(f"{task.name}: {task.source} return", task.rows) for task in report.tasks]
    suites = (comparison for comparison in report.comparisons if len(comparison.tasks) > 1)
    tables += [
        (f"Across {comparison.title}: {comparison.scale} score", comparison.rows)
        for comparison in suites
    ]
    width = None if sys.stdout.isatty() else PIPED_WIDTH
    console = Console(width=width, markup=False, emoji=False, highlight=False)
    with console.capture() as captured:
        for title, rows in tables:
            console.print(title, style="bold")
            console.print(_build_table(rows), "")
        for comparison in report.beside_rules:
            console.print(f"{comparison.task.name}: beside the rules", style="bold")
            console.print(f"{comparison.table!r}\n", soft_wrap=True)
        for note in report.notes:
            console.print(f"Note: {note}", soft_wrap=True)
    print(captured.get(), end="")


def _compute_info_means(groups: Iterable[Group]) -> dict[str, dict[str, float]]:
    """Return each group's mean over its runs, for each `log_info` metric."""
    values: dict[str, dict[str, list[float]]] = {}
    for group in groups:
        for name, value in (item for run in group.runs for item in run.log.info.items()):
            values.setdefault(name, {}).setdefault(group.label, []).append(value)
    return {name: {label: fmean(x) for label, x in values[name].items()} for name in sorted(values)}


def _get_headings(rows: Iterable[ScoreRow]) -> dict[str, str]:
    """Return a column heading for each metric in any of `rows`."""
    return {name: name.removesuffix(" IQM") for row in rows for name in row.figures}


def _make_percent_scale(estimates: Iterable[Estimate]) -> Callable[[float], float]:
    """Return a function that maps a value to its percent position in the range of `estimates`."""
    bounds = [bound for estimate in estimates for bound in (estimate, estimate.low, estimate.high)]
    low, high = np.nanmin(bounds), np.nanmax(bounds)
    return lambda value: round(100 * (value - low) / (high - low), 1) if high > low else 50


def _generate_records(report: Report) -> Iterator[tuple[str, dict[str, Any], Mapping[str, Any]]]:
    """Yield (table name, shared labels, metrics) for the CSV file."""
    labels: dict[str, Any]
    for task in report.tasks:
        for agent, metrics, runs, steps, _ in task.rows:
            labels = {"environment": task.name, "agent": agent, "runs": runs, "steps": steps}
            yield "scores", labels | {"note": task.source}, metrics
    for comparison in report.comparisons:
        labels = {"environment": ", ".join(task.name for task in comparison.tasks)}
        for agent, metrics, runs, *_ in comparison.rows:
            row_labels = {"agent": agent, "runs": runs, "note": comparison.scale}
            yield "aggregate", labels | row_labels, metrics
        for (agent, versus), probability in comparison.improvements.items():
            row_labels = {"agent": agent, "versus": versus}
            yield "improvement", labels | row_labels, {"probability": probability}
    for calibrated in report.calibrated:
        labels = {"environment": calibrated.task.name, "agent": calibrated.group.label}
        labels |= {"folder": calibrated.run.name, "seed": calibrated.run.seed}
        labels |= {"steps": calibrated.steps, "note": calibrated.verdict}
        yield "calibration", labels, {"episodes": calibrated.check.episodes, **calibrated.figures}
    for baseline in report.beside_rules:
        labels = {"environment": baseline.task.name, "note": f"{baseline.table.episodes} episodes"}
        for agent, metrics in baseline.figures["policies"].items():
            yield "rules", labels | {"agent": agent}, metrics
        differences = baseline.figures["differences"].values()
        for (rule, agent), metrics in zip(baseline.pairs, differences, strict=True):
            yield "rules", labels | {"agent": agent, "versus": rule}, metrics
    varied = find_differing_keys(group.settings for _, group in report.groups)
    for task, group in report.groups:
        settings = {
            name: value if type(value) in (int, float) else text.format_setting(value)
            for name, value in group.settings.items()
            if name in varied
        }
        yield "settings", {"environment": task.name, "agent": group.label}, settings
    for run, run_task, run_group, score in report.iterate_runs():
        labels = {"environment": run_task and run_task.name, "agent": run_group and run_group.label}
        labels |= {"folder": run.name, "seed": run.seed, "steps": run.log.steps, "note": run.state}
        yield "runs", labels, {"score": score}
    for note in report.notes:
        yield "notes", {"note": note}, {"": None}


def _format_cell(value: Any) -> Any:
    if isinstance(value, str):
        return escape_formula(text.escape_text(value))
    return None if isinstance(value, float) and math.isnan(value) else value


def _build_table(rows: Sequence[ScoreRow]) -> Table:
    headings = _get_headings(rows)
    counts = () if rows[0].steps is None else ("Seeds", "Steps")
    names = (*counts, headings.pop("IQM"), "95% interval", *headings.values())
    columns = (Column(name, justify="right", overflow="fold") for name in names)
    table = Table(Column("Agent", overflow="fold"), *columns, box=box.SIMPLE_HEAD, show_edge=False)
    for agent, metrics, runs, steps, _ in rows:
        cells = [str(runs), f"{steps:,}"] if counts else []
        cells += [text.format_number(metrics["IQM"]), text.format_interval(metrics["IQM"])]
        cells += [text.format_number(metrics[name]) if name in metrics else "" for name in headings]
        table.add_row(agent, *cells)
    return table
