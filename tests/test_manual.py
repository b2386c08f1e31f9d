"""The manual's examples run, with small networks and short training and evaluation."""

import json
import re
import runpy
import shlex
import sys
from functools import partial
from pathlib import Path

import gymnasium as gym
import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest
import typer
from extras import mark_slow, require_extra
from toy_tasks import ONLY_STATE, Bandit, get_weights, make_small_agent, train_and_log

import ogive
from ogive.cli.app import app
from ogive.networks.heads import HEADS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TUTORIALS = {"tutorial.md": "baseline_tutorial.py", "risk-tutorial.md": "risk_tutorial.py"}
RUN_ELSEWHERE = (*TUTORIALS, "export.md")


def read_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def limit_episodes(max_episodes, monkeypatch, names=("evaluate", "calibrate", "compare")):
    def call_with_limit(function, agent, env, episodes, **kwargs):
        return function(agent, env, min(episodes, max_episodes), **kwargs)

    for name in names:
        monkeypatch.setattr(ogive, name, partial(call_with_limit, getattr(ogive, name)))


@pytest.fixture
def learn_calls(small_agents, short_fits, tmp_path, monkeypatch):
    """Shorten training and evaluation. Yield each `learn` call's agent and its earlier weights."""

    def learn_briefly(agent, _, **kwargs):
        calls.append((agent, get_weights(agent)))
        return learn(agent, 448, **kwargs)

    learn, calls = ogive.Agent.learn, []
    monkeypatch.setattr(ogive.Agent, "learn", learn_briefly)
    limit_episodes(4, monkeypatch)
    limit_episodes(50, monkeypatch, ["record"])
    monkeypatch.chdir(tmp_path)
    yield calls
    gym.registry.pop("Shop-v0", None)


def check_page_code(page, learn_calls, capsys):
    code = "\n".join(read_code_blocks(page, "python"))
    exec(code, {"ogive": ogive})
    assert len(learn_calls) == code.count(".learn(")
    printed = capsys.readouterr().out
    assert bool(re.search(r"\d", printed)) == ("print(" in code)
    assert not re.search(r"\b(nan|inf)\b", printed)


README, *CODE_PAGES = [
    page for page in PAGES if read_code_blocks(page, "python") and page.name not in RUN_ELSEWHERE
]


@pytest.mark.parametrize("page", CODE_PAGES, ids=lambda page: page.name)
def test_page_code_runs_and_prints_finite_numbers(page, learn_calls, capsys, skip_updates):
    check_page_code(page, learn_calls, capsys)


@pytest.mark.parametrize("page", [README, *mark_slow(*CODE_PAGES)], ids=lambda page: page.name)
def test_page_code_changes_weights(page, learn_calls, capsys):
    check_page_code(page, learn_calls, capsys)
    for agent, before in learn_calls:
        layers = [name for name in before if name.endswith("output/weight")]
        after = get_weights(agent)
        assert layers and not any(np.array_equal(before[name], after[name]) for name in layers)


@pytest.mark.filterwarnings("ignore:Too few episodes")
def test_notebook_draws_its_stored_plots(learn_calls, skip_updates):
    cells = json.loads((ROOT / "examples/notebook.ipynb").read_text("utf-8"))["cells"]
    namespace = {}
    for cell in (cell for cell in cells if cell["cell_type"] == "code"):
        plt.close("all")
        exec("".join(cell["source"]), namespace)
        drawn = [number for number in plt.get_fignums() if plt.figure(number).axes[0].lines]
        assert len(drawn) == sum("image/png" in out.get("data", ()) for out in cell["outputs"])
    assert [agent.config.risk for agent, _ in learn_calls] == ["mean", "cvar:0.1"]


def test_minigrid_example_normalizes_image_and_rejects_text(
    small_agents, monkeypatch, skip_updates
):
    limit_episodes(1, monkeypatch)
    monkeypatch.setattr(sys, "argv", ["example", "1"])
    namespace = runpy.run_path(str(ROOT / "examples/minigrid_door_key.py"))
    agent, (start, _) = namespace["agent"], namespace["door_key"]().reset(seed=0)
    # Cell codes reach 10 in a space bounded by 255, and must not be normalized to near zero.
    predictor = agent._state.predictor
    obs, _ = predictor.env_spec.observations.read_batch(start)
    assert jax.vmap(predictor.model.inputs)(jax.device_put(obs))["observation['image']"].std() > 0.2
    with pytest.raises(ogive.OgiveError, match=r"MissionSpace.*\['mission'\].*FilterObservation"):
        ogive.Agent("dppo", "MiniGrid-DoorKey-5x5-v0")


def test_export_page_reads_exported_file(command):
    agent = make_small_agent("dppo", "Hopper-v5")
    agent.save("hopper.ogive")
    require_extra("onnx")
    command("export hopper.ogive --onnx hopper.onnx")
    namespace = {}
    exec("\n".join(read_code_blocks(ROOT / "docs/export.md", "python")), namespace)
    action, _ = agent.predict(namespace["observation"], deterministic=True)
    mean = agent.return_distribution(namespace["observation"]).mean()
    assert namespace["action"] == pytest.approx(action, abs=1e-5)
    assert namespace["expected_return"] == pytest.approx(mean, rel=1e-4)
    assert namespace["gamma"] == agent.config.gamma


@pytest.mark.filterwarnings("ignore:Too few episodes")
@pytest.mark.slow
def test_tutorial_risk_averse_agent_has_better_tail(small_agents, command, monkeypatch, capfd):
    limit_episodes(200, monkeypatch)
    monkeypatch.setattr(sys, "argv", ["risk_tutorial.py", "60000"])
    table = runpy.run_path(str(ROOT / "examples/risk_tutorial.py"))["table"]
    assert table.difference("averse", "neutral", "cvar:0.05").low > 0
    assert table.difference("neutral", "averse", "mean").low > 0
    assert "90% interval covers" in capfd.readouterr().out
    assert {file.stem for file in Path().glob("*.png")} == {"calibration", "frontier", "returns"}
    (export,) = read_code_blocks(ROOT / "docs/risk-tutorial.md", "sh")
    require_extra("onnx")
    command(export.removeprefix("ogive "))
    assert Path("hedger.onnx").exists()


def test_baseline_tutorial_runs(learn_calls, skip_updates, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["baseline_tutorial.py"])
    runpy.run_path(str(ROOT / "examples/baseline_tutorial.py"))
    assert re.search(r"A week earns -?\d+ more", capsys.readouterr().out)
    assert {file.name for file in Path().glob("battery.*")} == {"battery.png", "battery.ogive"}


@pytest.mark.parametrize("page", TUTORIALS)
def test_tutorial_quotes_its_script(page):
    script = (ROOT / "examples" / TUTORIALS[page]).read_text("utf-8")
    quoted = read_code_blocks(ROOT / "docs" / page, "python")
    assert quoted and all(block in script for block in quoted)


def test_every_manual_command_parses():
    commands = typer.main.get_command(app).commands
    lines = [
        line
        for page in PAGES
        for block in read_code_blocks(page, "sh")
        for line in block.splitlines()
    ]
    parsed = [shlex.split(line, comments=True) for line in lines if line.startswith("ogive ")]
    for _, name, *arguments in parsed:
        commands[name].make_context(name, arguments)
    assert {words[1] for words in parsed} >= commands.keys() - {"config", "list"}


@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        ("dppo", {}),
        ("trpo", {}),
        ("fqf", {}),
        ("d4pg", {}),
        ("xqc", {"learning_starts": 256}),
        ("ddpg", {"exploration": "parameter", "priority": "dual"}),
    ],
)
def test_every_logged_metric_is_documented(algo, settings, skip_updates):
    documented = re.findall(r"`(\w+/\w+)`", (ROOT / "docs/metrics.md").read_text("utf-8"))
    assert set().union(*train_and_log(make_small_agent(algo, **settings), 512)) <= set(documented)


def test_contributing_guide_head_learns(monkeypatch):
    namespace = {"__name__": __name__}
    exec(read_code_blocks(ROOT / "CONTRIBUTING.md", "python")[0], namespace)
    monkeypatch.setitem(HEADS, "quantile", namespace["NormalHead"])
    agent = make_small_agent("qrdqn", lambda: Bandit(lambda _, rng: rng.normal(5, 2))).learn(2000)
    z = agent.return_distribution(ONLY_STATE)
    assert (z.mean(), z.std()) == pytest.approx((5, 2), abs=0.25)
