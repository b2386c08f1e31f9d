"""The docstring of every public function and method names each of its parameters."""

import inspect
import re

import pytest

import ogive
from ogive.datasets.logs import Logs
from ogive.evaluation import predicted_distributions
from ogive.evaluation.calibration import Calibration
from ogive.evaluation.comparison import Comparison
from ogive.evaluation.estimates import Estimate
from ogive.evaluation.evaluate import Evaluation
from ogive.experiments.tuning.study import Study
from ogive.forecasting.forecast import Forecast

EXPORTED = [getattr(ogive, name) for name in ogive.__all__]
RETURNED_CLASSES = [
    Calibration,
    Comparison,
    Estimate,
    Evaluation,
    Forecast,
    Logs,
    Study,
    predicted_distributions.CriticDistribution,
    predicted_distributions.ForecastDistribution,
    predicted_distributions.OffPolicyDistribution,
]
UNDOCUMENTED_PARAMETERS = {"self", "others"}
"""`**others` only collects unknown keywords, for an error message."""


def list_public_methods(cls):
    members = inspect.getmembers(cls, inspect.isfunction)
    return [x for name, x in members if name[0] != "_" and x.__module__.startswith("ogive.")]


def find_missing_parameters(function):
    """A parameter is named in backticks, or at the start of an entry under `Args:`."""
    docstring = inspect.getdoc(function) or ""
    return [
        name
        for name in inspect.signature(function).parameters
        if name not in UNDOCUMENTED_PARAMETERS
        and not re.search(rf"`{name}\b|^ +\**{name}:", docstring, re.MULTILINE)
    ]


@pytest.mark.parametrize("public", EXPORTED + RETURNED_CLASSES, ids=lambda x: x.__name__)
def test_docstrings_name_all_parameters(public):
    functions = list_public_methods(public) if inspect.isclass(public) else []
    if public in EXPORTED and public is not ogive.OgiveError:
        functions.append(public)
    assert [x.__qualname__ for x in functions if not inspect.getdoc(x)] == []
    missing = {x.__qualname__: find_missing_parameters(x) for x in functions}
    assert {name: parameters for name, parameters in missing.items() if parameters} == {}
