"""Value types of the settings, with their parsers and limits."""

import os
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

NOT_A_SETTING = {"setting": False}
"""The metadata of a dataclass field that `Settings.options` does not fill."""

MAX_ATOMS = 1024
MAX_WIDTH = 8192
MAX_LAYERS = 16
MAX_WEIGHTS = 2**27
MAX_ENVS = 4096
MAX_WORKERS = 256
MAX_BATCH = 2**20
MAX_EPISODES = 10**6


def _parse_number(value: Any) -> Any:
    """Parse a string such as `"1e6"` as a number, and reject booleans."""
    if isinstance(value, bool):
        raise ValueError("it must be a number")
    if isinstance(value, str) and not value.isdigit():
        try:
            return float(value)
        except ValueError:
            raise ValueError("it must be a number") from None
    return value


def _parse_list(value: Any) -> Any:
    """Parse `64` and `64,64` as lists."""
    return str(value).strip("(,)").split(",") if isinstance(value, str | int) else value


def parse_column_names(value: Any) -> Any:
    """Parse `stock` and `stock,day` as lists."""
    return value.split(",") if isinstance(value, str) else value


def validate_address(value: str) -> str:
    """Require `host:port`. Ray treats `auto` as any cluster it finds, and `local` as a new one."""
    host, _, port = value.rpartition(":")
    if not host or "/" in host or not (port.isdecimal() and 0 < int(port) < 2**16):
        raise ValueError("it must be the head's host:port, such as 10.0.0.5:6379")
    return value


def _get_dataset_name(value: Any) -> Any:
    """Convert a dataset to its name or directory, so that the settings stay plain text."""
    if hasattr(value, "env_spec") and hasattr(value, "lengths"):  # `Logs`, passed separately
        return value.name
    if hasattr(value, "storage"):
        if list(value.episode_indices) != list(range(value.storage.total_episodes)):
            raise ValueError("it is a part of a dataset; save that part as a dataset of its own")
        value = value.storage.data_path
    return os.fspath(value) if isinstance(value, os.PathLike) else value


Number = Annotated[float, BeforeValidator(_parse_number)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
UnitInterval = Annotated[Number, Field(ge=0, le=1)]
NonNegativeInt = Annotated[int, Field(ge=0, le=2**53), BeforeValidator(_parse_number)]
PositiveInt = Annotated[NonNegativeInt, Field(ge=1)]
AtomCount = Annotated[PositiveInt, Field(le=MAX_ATOMS)]
LayerSizes = Annotated[
    tuple[Annotated[PositiveInt, Field(le=MAX_WIDTH)], ...],
    Field(min_length=1, max_length=MAX_LAYERS),
    BeforeValidator(_parse_list),
]
Address = Annotated[str, AfterValidator(validate_address)]
Names = Annotated[tuple[str, ...], BeforeValidator(parse_column_names)]
Dataset = Annotated[str, BeforeValidator(_get_dataset_name)]
