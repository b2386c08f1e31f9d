"""Turns a column of dates, times or numbers into a sort key."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl

from ogive.core.errors import OgiveError
from ogive.tables.numbers import Locate, parse_numbers

NUMBER = "number"
"""The `time_format` of plain numbers."""
YEAR_RANGE = 1678, 2261
"""The years that int64 nanoseconds since 1970 can represent."""
NUMERIC_YEAR_RANGE = 1900, 2100
"""A number is parsed as a date only within these years."""
NANOSECONDS_PER_DAY = 86_400 * 10**9

_SAMPLE_SIZE = 32
_DATE_SUBSTITUTIONS = [
    (r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*[.,\s]*", ""),
    (r"(\d)(?:st|nd|rd|th)\b", "${1}"),
    (r"\bsept\b", "sep"),
    (r"[-./,\s年月日]+", "-"),
    (r"-$", ""),
]
_DATE_FORMATS = {
    # By the pattern of a date after those substitutions.
    r"^\d+-\d+-\d+$": ["%Y-%m-%d", "%d-%m-%Y", "%m-%d-%Y", "%d-%m-%y", "%m-%d-%y", "%y-%m-%d"],
    r"^\d+-\d+$": ["%Y-%m", "%m-%Y", "%m-%y", "%y-%m", "%d-%m", "%m-%d"],
    r"^\d{7,8}$": ["%Y%m%d", "%d%m%Y", "%m%d%Y"],
    r"^\d{5,6}$": ["%Y%m", "%m%Y", "%d%m%y", "%m%d%y", "%y%m%d"],
    r"[a-z]{3}.*\d|\d.*[a-z]{3}": [
        *("%d-%B-%Y", "%B-%d-%Y", "%Y-%B-%d", "%d-%B-%y", "%B-%d-%y", "%d%B%Y"),
        *("%B-%Y", "%Y-%B", "%B-%y", "%B-%d", "%d-%B"),
    ],
    r"w\d": ["%G-w%V", "%Gw%V", "w%V-%G"],
    r"q\d": ["%Y-q%m", "%Yq%m", "q%m-%Y"],  # as a month, a quarter sorts the same
}
_CLOCK = r"(?:^|[t\s,]+)\d\d?:\d\d[\d:.,]*\s*(?:[ap]m)?\s*(?:z|utc|gmt|[-+][\d:]+)?$"
_CLOCK_FORMATS = [
    f"%Y-%m-%d {clock}{zone}"
    for zone in ("", "%#z")
    for clock in ("%H:%M:%S%.f", "%H:%M", "%I:%M:%S%.f%p", "%I:%M%p")
]


def parse_times(cells: pl.Series, time_format: str | None, locate: Locate) -> pl.Series | None:
    """Return a key that sorts `cells` by time, or None if they are plain numbers.

    Without `time_format`, every format that fits all of `cells` must give the same order.
    """
    if cells.dtype.is_temporal():
        return cells.to_physical()
    if time_format == NUMBER or cells.dtype == pl.Boolean:
        return None
    if time_format is None and (iso_times := _parse_iso(cells)) is not None:
        return iso_times
    if time_format is None:
        return _infer_keys(cells, locate)
    values = cells.unique()
    keys = cells.replace_strict(values, _parse_format(values.cast(pl.String), time_format))
    if location := locate(keys.is_null()):
        raise OgiveError(f"{location}, which does not match time_format={time_format!r}.")
    return keys


def _parse_iso(cells: pl.Series) -> pl.Series | None:
    """Parse ISO 8601 timestamps, the common case, or return None."""
    if cells.dtype != pl.String or not cells.str.contains(r"^\d{4}-\d\d-\d\d").all():
        return None
    unit: Any = "ns" if cells.str.contains(r"\.\d{7}").any() else "us"
    try:
        return cells.str.to_datetime(time_unit=unit, time_zone="UTC", cache=False).to_physical()
    except pl.exceptions.PolarsError:
        return None


def _infer_keys(cells: pl.Series, locate: Locate) -> pl.Series | None:
    # Test a sample first, so that a long column of plain numbers is not parsed as dates.
    sample = cells.head(_SAMPLE_SIZE).cast(pl.String)
    if not parse_numbers(sample).has_nulls() and all(
        days.has_nulls() for _, days in _parse_dates(_split_clocks(sample)[0], is_numeric=True)
    ):
        return None
    text, numbers = cells.cast(pl.String).str.to_lowercase(), parse_numbers(cells)
    is_numeric = not numbers.has_nulls()
    dates, clocks = _split_clocks(text)
    offsets = _parse_clocks(clocks, locate)
    if (dates == "").all() and not offsets.has_nulls():
        if np.ptp(offsets.to_numpy()) <= NANOSECONDS_PER_DAY / 2:
            return offsets
        raise _build_format_error(
            locate(dates == ""), "has no date, and may pass midnight", "%H:%M"
        )
    candidates = {name: days + offsets for name, days in _parse_dates(dates, is_numeric)}
    keys = {name: key for name, key in candidates.items() if not key.has_nulls()}
    if not keys and not is_numeric:
        best = min([numbers, *candidates.values()], key=pl.Series.null_count)
        problem = "is not a number or an ISO date, nor a date in one format with the other rows"
        raise _build_format_error(locate(best.is_null()), problem, "%d/%m/%Y %H:%M")
    has_leading_zero = text.str.contains(r"^0\d").any()
    if is_numeric and not (has_leading_zero and any("%Y" in name for name in keys)):
        keys = {NUMBER: numbers} | keys
    first, *others = keys
    for other in others:
        if location := locate(keys[first].rank("dense") != keys[other].rank("dense")):
            example, alternative = (_restore_format(name, text[0]) for name in (first, other))
            problem = f"is ambiguous: {example!r} and {alternative!r} give different orders"
            raise _build_format_error(location, problem, alternative)
    for name in sorted(keys.keys() & {"%d-%m", "%m-%d", "%B-%d", "%d-%B"}):
        is_date = has_leading_zero or not is_numeric
        is_date |= name == "%d-%m" and text.str.contains(r"\D0\d$").any()
        if is_date and np.ptp(keys[name].to_numpy()) > 183 * NANOSECONDS_PER_DAY:
            problem = "is ambiguous: it has no year, and the rows may pass New Year"
            raise _build_format_error(locate(text != ""), problem, _restore_format(name, text[0]))
    return None if first == NUMBER else keys[first]


def _split_clocks(text: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Return the dates and the times of day, which may be empty."""
    text = text.str.replace(r"^(\d{7,8})t?(\d\d)(\d\d)(\d\dz?)$", "${1} ${2}:${3}:${4}")
    text = text.str.replace(r"^(\d{8})t?(\d\d)(\d\d)$", "${1} ${2}:${3}")
    dates = text.str.replace(_CLOCK, "")
    return dates, text.str.strip_prefix(dates)


def _parse_dates(dates: pl.Series, is_numeric: bool) -> Iterator[tuple[str, pl.Series]]:
    """Yield each format that fits the first date, with nanoseconds, or null where it does not."""
    values = text = dates.unique(maintain_order=True)
    for pattern, replacement in _DATE_SUBSTITUTIONS:
        text = text.str.replace_all(pattern, replacement)
    for pattern, formats in _DATE_FORMATS.items():
        for name in formats if re.search(pattern, text[0]) else ():
            completed, date_format = _complete_date(
                _restore_zeros(text, name) if is_numeric else text, name
            )
            days = completed.str.to_date(date_format, strict=False)
            years = days.dt.year().fill_null(0)
            is_in_range = years.is_between(*(NUMERIC_YEAR_RANGE if is_numeric else YEAR_RANGE))
            days = days.set(~is_in_range, None).cast(pl.Int64)
            if days[0] is None or (is_numeric and "%y" in name and not _are_recent(years, text)):
                continue
            yield name, dates.replace_strict(values, days * NANOSECONDS_PER_DAY)


def _are_recent(years: pl.Series, text: pl.Series) -> bool:
    """Return whether numbers end in plausible two-digit `years`: 12.23 and 1.24, but not 1.5."""
    is_consecutive = np.ptp(years.to_numpy()) < years.n_unique()
    return is_consecutive and (years.is_between(1990, 2050) & text.str.contains(r"\d\d$")).all()


def _parse_clocks(clocks: pl.Series, locate: Locate) -> pl.Series:
    """Return nanoseconds since midnight UTC: 0 where there is no clock, null for a wrong one."""
    if (clocks == "").all():
        return pl.zeros(len(clocks), pl.Int64, eager=True)
    values = (clocks := clocks.replace("", "0:00")).unique()
    text = values.str.replace_all(r"^[t,]|\s", "")
    text = "1970-01-01 " + text.str.replace_many(["utc", "gmt", ","], ["z", "z", "."])
    has_zone = text.str.contains(r":.*[-+z]")
    if has_zone.any() and not has_zone.all():
        location = locate(~clocks.replace_strict(values, has_zone))
        raise OgiveError(f"{location}, which has no time zone, though other rows have one.")
    offsets = pl.select(pl.coalesce(_to_nanoseconds(text, name) for name in _CLOCK_FORMATS))
    return clocks.replace_strict(values, offsets.to_series())


def _parse_format(text: pl.Series, time_format: str) -> pl.Series:
    if not parse_numbers(text).has_nulls():
        text = _restore_zeros(text, time_format)
    try:
        return _to_nanoseconds(*_complete_date(text, time_format.replace(".%f", "%.f")))
    except pl.exceptions.PolarsError as error:
        reason = str(error).splitlines()[0]
        raise OgiveError(f"Cannot use time_format={time_format!r}: {reason}") from None


def _to_nanoseconds(text: pl.Series, time_format: str) -> pl.Series:
    def parse_with_unit(unit: str) -> pl.Series:
        return text.str.strptime(pl.Datetime(unit, "UTC"), time_format, strict=False)  # type: ignore[arg-type]

    # Polars wraps a year that nanoseconds cannot hold, such as the 24 that %Y finds in 1/3/24.
    is_in_range = parse_with_unit("us").dt.year().is_between(*YEAR_RANGE).fill_null(False)
    return parse_with_unit("ns").to_physical().set(~is_in_range, None)


def _restore_zeros(text: pl.Series, date_format: str) -> pl.Series:
    """Undo what storing a date as a number drops: 01022024 is 1022024, and 11.2020 is 11.202."""
    if date_format.count("%") * 2 == len(date_format):
        return text.str.zfill(len(date_format) + 2 * date_format.count("%Y"))
    if date_format.endswith("%Y"):
        return (text + "000").str.replace(r"^(\d+\D\d{4})0*$", "${1}")
    if text.str.contains(r"\D0\d$").any():
        return text.str.replace(r"(\D\d)$", "${1}0")
    return text


def _complete_date(text: pl.Series, time_format: str) -> tuple[pl.Series, str]:
    """Add the fields that `time_format` lacks, which Polars needs to build a date."""
    fields = [("YyGgFDxcs+", "%Y", "2000"), ("mbBhjVUWFDxcs+", "%m", "01")]
    has_week = any(f"%{code}" in time_format for code in "VUW")
    fields.append(("uwaA", "%u", "1") if has_week else ("dejFDxcs+", "%d", "01"))
    if "%H" in time_format or "%I" in time_format:
        fields.append(("M", "%M", "00"))
    for codes, code, value in fields:
        if not any(f"%{each}" in time_format.replace("%-", "%") for each in codes):
            text, time_format = text + f"|{value}", f"{time_format}|{code}"
    return text, time_format


def _restore_format(name: str, example: str) -> str:
    """Return the format `name` with the separators, and any clock, of the value `example`."""
    date = pl.Series([example]).str.replace(_CLOCK, "")
    separators = date.str.extract_all(r"[-./,\s]+")[0].to_list()
    for separator in separators:
        name = name.replace("-", separator.replace("-", "\0"), 1)
    clock = ["", " %H:%M", " %H:%M:%S"][min(example.count(":"), 2)]
    return name.replace("\0", "-") + clock


def _build_format_error(location: str | None, problem: str, example: str) -> OgiveError:
    return OgiveError(
        f"{location}, which {problem}. Give its format, such as time_format={example!r} "
        f"(--set time_format=... on the command line), or {NUMBER!r} for plain numbers."
    )
