"""Writes logs with their schema, and reads that schema back."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from jaxtyping import Shaped

from ogive.core.disk import write_atomically
from ogive.core.errors import OgiveError
from ogive.core.spec import EnvironmentSpec
from ogive.datasets.logs import Logs
from ogive.datasets.spaces import find_outside_bounds
from ogive.logging.csv_logs import escape_formula

SCHEMA_VERSION = 1
METADATA_KEY = "ogive"
MAX_HASHES = 256


class SavedSchema(NamedTuple):
    env_spec: EnvironmentSpec
    exceeds_bounds: bool
    """Whether the behavior policy's actions exceeded the bounds of its Box."""
    episode_hashes: list[int]
    """A sample of hashes, to distinguish an edited file from another dataset of the same name."""

    def matches_logs(self, logs: Logs) -> bool:
        return bool(np.isin(np.array(self.episode_hashes, np.uint64), logs.episode_hashes).any())


def get_schema_path(file: Path) -> Path:
    return file.with_name(f"{file.name}.schema.json")


def save_logs(logs: Logs, file: Path) -> None:
    if file.suffix.lower() not in (".csv", ".parquet"):
        raise OgiveError(f"Logs are saved as .csv or .parquet, not as {file.name!r}.")
    frame = pl.DataFrame([_to_series(*item) for item in logs.to_columns().items()])
    schema = {
        "version": SCHEMA_VERSION,
        "interface": replace(logs.env_spec, columns=logs.env_spec.schema).to_json(),
        "exceeds_bounds": bool(find_outside_bounds(logs.env_spec, logs.action).any()),
        "episode_hashes": [f"{x:x}" for x in np.unique(logs.episode_hashes)[:MAX_HASHES]],
    }
    if file.suffix.lower() == ".parquet":
        with write_atomically(file) as temp_path:
            return frame.write_parquet(temp_path, metadata={METADATA_KEY: json.dumps(schema)})
    text = (frame[name] for name in frame.select(pl.col(pl.String)).columns)
    escaped = (
        x.replace({each: escape_formula(each) for each in x.drop_nulls().unique()}) for x in text
    )
    with (
        write_atomically(file) as temp_path,
        write_atomically(get_schema_path(file)) as temp_schema_path,
    ):
        frame.with_columns(escaped).rename(escape_formula).write_csv(temp_path)
        temp_schema_path.write_text(json.dumps(schema) + "\n")


def read_schema(file: Path) -> SavedSchema | None:
    """Return the schema that `save_logs` wrote with `file`, if there is one."""
    try:
        if file.suffix.lower() == ".parquet" and file.is_file():
            with file.open("rb") as stream:
                text = pl.read_parquet_metadata(stream).get(METADATA_KEY)
        else:
            file = get_schema_path(file)
            text = file.read_text() if file.is_file() else None
        if text is None:
            return None
        saved = json.loads(text)
        if saved["version"] != SCHEMA_VERSION:
            raise ValueError(f"its version is {saved['version']!r:.20}, and needs a newer Ogive")
        hashes = [int(each, 16) for each in saved["episode_hashes"]]
        env_spec = EnvironmentSpec.from_json(saved["interface"])
        return SavedSchema(env_spec, saved["exceeds_bounds"], hashes)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, AssertionError) as error:
        raise OgiveError(
            f"Cannot read the schema in {file}: {error}. Remove it to infer the spaces instead."
        ) from None


def _to_series(name: str, values: Shaped[np.ndarray, "rows"]) -> pl.Series:
    data: Any = np.ma.getdata(values)
    series = pl.Series(name, data.tolist() if data.dtype == object else data)
    return series.set(pl.Series(np.ma.getmaskarray(values)), None)
