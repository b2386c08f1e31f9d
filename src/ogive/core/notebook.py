"""Tables and plots as HTML, for a notebook to show."""

import base64
import io
from collections.abc import Callable, Mapping
from html import escape
from typing import Any

from ogive.core.imports import import_extra


def render_table(heading: str, rows: Mapping[Any, Mapping[str, Any]]) -> str:
    """Return an HTML table whose rows begin with their key. A None cell is empty."""
    columns = list(dict.fromkeys(name for row in rows.values() for name in row))
    lines: list[tuple[str, list[Any]]] = [("th", [heading, *columns])]
    lines += [("td", [name, *map(row.get, columns)]) for name, row in rows.items()]
    cells = ("".join(f"<{tag}>{escape(format_cell(x))}</{tag}>" for x in row) for tag, row in lines)
    return f"<table>{''.join(f'<tr>{row}</tr>' for row in cells)}</table>" if rows else ""


def format_cell(value: Any) -> str:
    """Format `value` for a table cell. An estimate includes its confidence interval."""
    if isinstance(value, float):
        return repr(value) if hasattr(value, "low") else f"{value:.4g}"
    return "" if value is None else str(value)


def render_paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>" if text else ""


def render_plot(draw: Callable[[Any], object]) -> str:
    """Return `draw(axes)` as an HTML image. Avoids pyplot, so a notebook does not show it twice."""
    from matplotlib.figure import Figure

    figure, png = Figure((5, 3.3), layout="constrained"), io.BytesIO()
    draw(figure.subplots())
    figure.savefig(png, format="png", dpi=100)
    encoded = base64.b64encode(png.getvalue()).decode()
    return f'<img alt="A plot" src="data:image/png;base64,{encoded}">'


def make_data_frame(columns: Any) -> Any:
    return import_extra("pandas", "notebook", "to_frame").DataFrame(columns).infer_objects()
