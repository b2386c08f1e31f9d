"""The five representations of a return distribution. A new head is one file and one entry here."""

from collections.abc import Callable

from ogive.networks.heads.base import Head
from ogive.networks.heads.categorical import CategoricalHead
from ogive.networks.heads.fqf import FqfHead
from ogive.networks.heads.implicit import ImplicitHead
from ogive.networks.heads.quantile import QuantileHead
from ogive.networks.heads.scalar import ScalarHead
from ogive.networks.layers import Rng
from ogive.networks.options import NetworkOptions

HEADS: dict[str, Callable[[int, int, NetworkOptions, Rng], Head]] = {
    "scalar": ScalarHead,
    "categorical": CategoricalHead,
    "quantile": QuantileHead,
    "implicit": ImplicitHead,
    "fqf": FqfHead,
}
"""Each takes the feature count, the output count, the options and a random generator."""
