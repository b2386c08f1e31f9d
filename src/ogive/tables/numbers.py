"""Parses text as numbers, with one decimal mark for a whole table."""

from collections.abc import Callable
from dataclasses import dataclass, field

import polars as pl

from ogive.core.errors import OgiveError

MAX_LABELS_WITH_UNIT = 12

Locate = Callable[[pl.Series], str | None]
"""Describes the first cell where a mask is true, with its file, row, value and column."""

_CURRENCY_CODES = (
    "USD EUR GBP JPY CNY RMB CHF CAD AUD NZD HKD SGD SEK NOK DKK ISK PLN CZK HUF RON BGN RUB UAH "
    "TRY ILS AED SAR EGP ZAR NGN KES INR PKR BDT KRW TWD THB MYR IDR PHP VND BRL MXN ARS CLP COP "
    r"BTC [kK]r\.? Rs\.? Fr\.? Rp zł Kč Ft 円 元"
)
_CURRENCY = rf"(?:[A-Z]{{0,3}}\p{{Sc}}|{'|'.join(_CURRENCY_CODES.split())})"
_SIGN, _DIGITS = r"[-−–+(\s]*", r"\d[\d.,'’\s]*"
_UNIT = r"[\p{L}\p{Sc}°/][\p{L}\p{Sc}°/²³.]{0,11}"
_QUANTITY = (
    rf"^{_SIGN}{_CURRENCY}?{_SIGN}\.?{_DIGITS}(?:[%‰]|{_CURRENCY})?[-)]?$"
    rf"|^{_SIGN}(?:{_CURRENCY}|[A-Z]{{3}}\s)?{_SIGN}{_DIGITS}[.,]\d+\s?(?:{_UNIT})?\)?$"
)
_INTEGER_WITH_UNIT = rf"^{_SIGN}{_DIGITS}(?:\s{_UNIT}|[kmc]?[gmls]|[khKM]|°[CF]?|min|lbs?|oz)$"


def parse_numbers(cells: pl.Series) -> pl.Series:
    """Return floats, with null for a cell that is no number. A comma is a decimal mark."""
    numbers = cells.cast(pl.Float64, strict=False)
    if cells.dtype != pl.String or numbers.null_count() == cells.null_count():
        return numbers
    plain = cells.str.to_lowercase().replace({"true": "1", "false": "0"})
    return plain.str.replace_many([",", "−"], [".", "-"]).cast(pl.Float64, strict=False)


def find_quantities(cells: pl.Series) -> pl.Series:
    """Return which cells are numbers with a currency, a unit or thousands separators.

    A few recurring integers with a unit, such as `36 months` and `60 months`, are labels.
    """
    has_unit = cells.str.contains(_INTEGER_WITH_UNIT)
    with_unit = cells.filter(has_unit)
    is_varied = with_unit.n_unique() > min(MAX_LABELS_WITH_UNIT, len(with_unit) / 2)
    return cells.str.contains(_QUANTITY) | (has_unit & is_varied)


@dataclass
class DecimalMarks:
    """Where points and commas occur in a table's numbers, and whether each may group thousands."""

    allows_both: bool = False
    """Whether both marks may occur, in numbers where they cannot separate thousands."""
    _certain: dict[str, str] = field(default_factory=dict)
    _ambiguous: dict[str, str] = field(default_factory=dict)

    def update(self, numbers: pl.Series, locate: Locate) -> None:
        """Record the marks in `numbers`, which is text."""
        for mark in ".,":
            if mark in self._certain and not self.allows_both:
                continue
            if (has_mark := numbers.str.contains(mark, literal=True)).any():
                is_grouped = numbers.str.contains(rf"^[-+−]?[1-9]\d{{0,2}}[{mark}]\d{{3}}$")
                if location := locate(has_mark & ~is_grouped):
                    self._certain.setdefault(mark, location)
                if location := locate(is_grouped):
                    self._ambiguous.setdefault(mark, location)

    def check_consistency(self, separator: str) -> None:
        """Reject mixed decimal marks. If none is certain, a `separator` of `;` implies commas."""
        prefer, checked = (min, {}) if self.allows_both else (max, self._certain)
        decimal_mark = prefer(self._certain, default="," if separator == ";" else ".")
        for mark, location in (checked | self._ambiguous).items():
            if mark != decimal_mark:
                raise OgiveError(
                    f"{location}, which may have a separator of thousands or another decimal mark "
                    "than the rest. Save the numbers with one decimal mark and no other."
                )
