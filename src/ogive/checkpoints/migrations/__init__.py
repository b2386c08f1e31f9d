"""The steps that migrate a checkpoint's tree from each format version to the next.

A step's behavior never changes once the later one is released. Any
top-level key may be missing, since a reader can skip some.
"""

from collections.abc import Callable

from ogive.checkpoints.migrations.format_1 import Tree, migrate_format_1, migrate_settings
from ogive.checkpoints.migrations.format_2 import migrate_format_2

__all__ = ["FORMAT_VERSION", "MIGRATIONS", "migrate", "migrate_settings"]


MIGRATIONS: dict[int, Callable[[Tree], None]] = {1: migrate_format_1, 2: migrate_format_2}
"""By version, the function that converts its tree to the next version's, in place."""

FORMAT_VERSION = max(MIGRATIONS) + 1


def migrate(tree: Tree, version: int) -> None:
    for step in range(version, FORMAT_VERSION):
        MIGRATIONS[step](tree)
