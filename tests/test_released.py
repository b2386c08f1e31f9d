"""What a release wrote, and what programs call, must keep working."""

import inspect
import json
import re
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import typer
import yaml
from safetensors.numpy import load_file
from stored_runs import RUNS, SINCE, compute_tails, given_again

import ogive
from ogive.checkpoints.arrays import STORED_NAMES
from ogive.checkpoints.migrations import FORMAT_VERSION
from ogive.cli.app import app
from ogive.cli.options import read_overrides
from ogive.config.algorithms import ALGORITHMS
from ogive.config.resolve import resolve_settings
from ogive.evaluation.calibration import Calibration
from ogive.evaluation.estimates import Estimate
from ogive.evaluation.evaluate import Evaluation

FIXTURES = Path(__file__).parent / "fixtures"
SURFACE = yaml.safe_load((FIXTURES / "surface.yaml").read_bytes())
TAILS = json.loads((FIXTURES / "tails.json").read_bytes())
"""By release, `compute_tails` of each fixture that it can read, from running that release."""
DIRECTORIES = sorted(FIXTURES.glob("format-*/*"), key=lambda path: (path.name, path))


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_each_format_has_every_fixture(version):
    assert {f.name for f in DIRECTORIES if f.parent.name == f"format-{version}"} == {
        name for name in RUNS if SINCE.get(name, 1) <= version
    }


def read_arrays(file):
    """The numbers of each stored array, whatever it is called."""
    stored = {name: array.astype(float) for name, array in load_file(file).items()}
    return {name: (array.squeeze().shape, array.tobytes()) for name, array in stored.items()}


def list_resume_cases():
    """Each fixture's updates take seconds to compile, so by default most are only traced."""
    cases = []
    for path in DIRECTORIES:
        name = f"{path.parent.name}-{path.name}"
        is_default = name in ("format-1-dppo", "format-1-fqf", "format-2-d4pg")
        cases.append(pytest.param(path, is_default, id=name))
        if not is_default:
            cases.append(pytest.param(path, True, id=f"{name}-updates", marks=pytest.mark.slow))
    return cases


@pytest.mark.filterwarnings("error:The episodes in progress", "ignore:Too few episodes")
@pytest.mark.parametrize(("fixture", "runs_updates"), list_resume_cases())
def test_stored_run_loads_predicts_the_same_and_resumes(fixture, runs_updates, tmp_path, request):
    if not runs_updates:
        request.getfixturevalue("skip_updates")
    directory, again = shutil.copytree(fixture, tmp_path / "run"), given_again(fixture.name)
    expected = json.loads((directory / "expected.json").read_text())
    observation, mask = expected["observation"], expected.get("action_mask")
    for file in ("best.ogive", "checkpoint.ogive")[fixture.name in SINCE :]:
        agent = ogive.load(directory / file, encoder=again["encoder"])
        action, _ = agent.predict(observation, deterministic=True, action_mask=mask)
        z = agent.return_distribution(observation, action_mask=mask)
        np.testing.assert_allclose(action, expected["action"], atol=1e-4)
        np.testing.assert_allclose([z.mean(), z.std()], expected["moments"], rtol=1e-4)
        name = f"{fixture.parent.name}/{fixture.name}"
        tails = expected.get("tails") or TAILS["6037e18"][name]
        np.testing.assert_allclose(compute_tails(z), tails, rtol=1e-4, atol=1e-4)
        if name in TAILS["9f47665"]:  # which read the atoms alone: the changelog's upgrade step
            atom_tails = compute_tails(ogive.Distribution(z.values, z.weights))
            np.testing.assert_allclose(atom_tails, TAILS["9f47665"][name], rtol=1e-4, atol=1e-4)

    resumed = ogive.load(directory, out=directory, **again)
    resumed.save(tmp_path / "new.ogive")
    kept = set(read_arrays(tmp_path / "new.ogive").values())
    lost = [name for name, array in read_arrays(directory / file).items() if array not in kept]
    # Format 1 kept variances and one count, where later ones keep deviations and a count each.
    # It also kept zeros: as the drift of noise that has none, and as the optimizer's moments of a
    # support. A frontier is worked out anew, so it may round in another way.
    assert [
        name
        for name in lost
        if not re.search(r"inputs\.moments.*(variance|count)|\.(mu|nu)\..*ends|frontier", name)
        and not ("drift" in name and fixture.name != "d4pg")
    ] == []

    request.getfixturevalue("short_fits")
    _, before = (directory / "monitor.csv").read_text().split("\n", 1)
    assert resumed.learn(256).steps == agent.steps + 256
    if fixture.name == "stage":
        assert resumed.return_distribution(observation, action_mask=mask).episodes > 90
    _, after = (directory / "monitor.csv").read_text().split("\n", 1)
    assert after.startswith(before) and after != before


@pytest.mark.filterwarnings("ignore:.*may not repeat its run")
@pytest.mark.parametrize("fixture", DIRECTORIES, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_stored_settings_start_new_run(fixture):
    given = read_overrides(fixture / "config.yaml", None)
    settings = resolve_settings(given["algo"], given)
    saved = ogive.load(fixture, encoder=given_again(fixture.name)["encoder"]).config
    if fixture.parent.name == "format-1":  # it had no forecast stage, and resumes with one
        saved = saved.model_copy(update={"forecast_share": 0})
    assert dict(settings) == dict(saved)


def test_renaming_a_field_need_not_rename_its_arrays():
    for name in RUNS.keys() - SINCE.keys():
        agent = ogive.load(FIXTURES / "format-1" / name, **given_again(name))
        for path, _ in jax.tree.leaves_with_path(agent._state.trainer.state.learner):
            fields = {key.name for key in path if isinstance(key, jax.tree_util.GetAttrKey)}
            assert fields - {"policy"} <= STORED_NAMES.keys()


def test_public_names_stay():
    names = "Agent Distribution OgiveError load evaluate compare forecast calibrate"
    names += " directional_metric"
    assert all(callable(getattr(ogive, name)) for name in names.split())
    assert set(names.split()) <= set(ogive.__all__)


@pytest.mark.parametrize("family", SURFACE["settings"])
def test_settings_keep_their_names(family):
    fields = ALGORITHMS[family].family.settings.model_fields
    assert set(SURFACE["settings"][family].split()) <= set(fields)


def test_algorithms_keep_their_names():
    assert set(SURFACE["algorithms"].split()) <= set(ALGORITHMS)


@pytest.mark.parametrize("name", SURFACE["commands"])
def test_commands_keep_their_flags(name):
    parameters = typer.main.get_command(app).commands[name].params
    flags = {flag for parameter in parameters for flag in parameter.opts}
    assert set(SURFACE["commands"][name].split()) <= flags


@pytest.mark.parametrize("kind", [ogive.Distribution, Evaluation, Calibration, Estimate])
def test_results_keep_their_methods(kind):
    for method, arguments in SURFACE["methods"][kind.__name__].items():
        parameters = list(inspect.signature(getattr(kind, method)).parameters)[1:]
        assert parameters[: len(arguments.split())] == arguments.split()


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (ogive.Agent, "algo env * out eval_env encoder"),
        (ogive.Agent.learn, "self steps callback *"),
        (
            ogive.Agent.predict,
            "self observation state episode_start deterministic * action_mask risk",
        ),
        (ogive.Agent.return_distribution, "self observation action * action_mask"),
        (ogive.Agent.save, "self path policy_only *"),
        (ogive.Agent.wrap, "self env risk *"),
        (ogive.load, "path env * out eval_env encoder"),
        (ogive.evaluate, "agent env episodes seed * deterministic risk env_kwargs"),
        (ogive.calibrate, "agent env episodes seed * deterministic env_kwargs"),
        (ogive.compare, "policies env episodes seed * risk deterministic env_kwargs env_workers"),
        (ogive.forecast, "policy env * gamma episodes seed deterministic env_kwargs env_workers"),
        (ogive.Distribution, "values weights *"),
        (ogive.directional_metric, "u v *"),
    ],
)
def test_public_arguments_keep_names_and_positions(function, arguments):
    positional, named = (part.split() for part in arguments.split("*"))
    parameters = list(inspect.signature(function).parameters)
    assert parameters[: len(positional)] == positional
    assert set(named) <= set(parameters)
