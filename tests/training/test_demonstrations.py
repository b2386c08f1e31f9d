"""Learning from a Minari dataset."""

import itertools
import json
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import jax.numpy as jnp
import numpy as np
import pytest
from extras import mark_slow, require_extra
from odd_envs import Counter, InfoMask
from toy_tasks import STARTS, Bandit, Sides, have_same_weights, make_small_agent, train_and_log

import ogive
from ogive.distributions.losses import compute_margin_loss

minari = require_extra("demos", "minari")
record = runpy.run_path(str(Path(__file__).parents[2] / "examples/record_demonstrations.py"))[
    "record"
]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")


@pytest.fixture(autouse=True)
def temporary_dataset_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))


def record_dataset(env, policy, name="toy/expert-v0"):
    expert = SimpleNamespace(
        predict=lambda observation, **_: (policy(observation), None),
        wrap=lambda env: env,
        config=SimpleNamespace(algo="scripted"),
    )
    return record(expert, env, name)


def record_sides_dataset(continuous=False):
    if continuous:
        return record_dataset(Sides(True), lambda observation: observation[:1] / 2)
    return record_dataset(Sides(), lambda observation: int(observation[0] > 0))


def test_margin_loss_values():
    scores = jnp.float32([1, 3, -jnp.inf])
    losses = [
        compute_margin_loss(scores, jnp.int32(expert_action), margin)
        for expert_action, margin in [(0, 0.5), (1, 0.5), (1, 2.5)]
    ]
    assert losses == [2.5, 0, 0.5]


@pytest.mark.parametrize("algo", ["qrdqn", *mark_slow("d4pg", "xqc")])
def test_pretraining_imitates_and_resume_needs_no_dataset(algo, tmp_path):
    continuous = algo != "qrdqn"
    dataset = record_sides_dataset(continuous)
    settings = {"demonstrations": dataset, "pretrain_updates": 600, "buffer_size": 128}
    agent = make_small_agent(algo, total_steps=1000, **settings).learn(1)
    assert agent.steps <= 64
    action, _ = agent.predict(STARTS, deterministic=True)
    assert action.ravel() == pytest.approx([-0.5, 0.5] if continuous else [0, 1], abs=0.2)

    agent.save(tmp_path / "agent.ogive")
    shutil.rmtree(tmp_path / "datasets")
    resumed = ogive.load(tmp_path / "agent.ogive", lambda: Sides(continuous)).learn()
    last = train_and_log(agent, None)[-1]
    assert have_same_weights(agent, resumed)
    # The replay buffer has wrapped many times, and still holds the 40 demonstrated steps.
    assert last["train/demo_share"] > 0.3


@pytest.mark.parametrize(("priority", "fraction"), [("uniform", 40 / 104), ("sampling", 120 / 184)])
def test_demonstration_sampling_follows_count_and_priority_bonus(priority, fraction):
    record_sides_dataset()
    settings = {"priority": priority, "priority_alpha": 1, "priority_epsilon": 1e-9}
    agent = make_small_agent(
        "dqn", demonstrations="toy/expert-v0", demo_priority_bonus=2, **settings
    )
    trainer, rng = agent._state.trainer, np.random.default_rng(0)
    trainer.start_collecting()
    trainer.add_rollout(trainer._collect_rollout(trainer.predictor().model))
    _, slots = trainer._data.sample_batches(100, 1, rng)
    trainer._data.update_priorities(slots, np.ones(slots.shape), 1.0)
    batch, _ = trainer._data.sample_batches(100, 1, rng)
    assert batch.extras["demonstrated"].mean() == pytest.approx(fraction, abs=0.02)
    is_first_step = batch.extras["demonstrated"] & (batch.obs["observation"][..., 1] == -1)
    assert (batch.action == (batch.obs["observation"][..., 0] > 0))[is_first_step].all()
    assert batch.reward[is_first_step] == pytest.approx(0.99)


def test_unmasked_dataset_works_with_masked_env():
    masks = [[True, True, False], [False, True, True], [False] * 3]
    directory = Path(record_dataset(Counter(), lambda _: 1).storage.data_path).parent
    agent = make_small_agent("dqn", lambda: InfoMask(masks), demonstrations=directory)
    batch, _ = agent._state.trainer._data.sample_batches(1, 1, np.random.default_rng(0))
    assert np.all(batch.obs.get("mask", True))
    assert (batch.action == 1).all()


@pytest.mark.parametrize(
    ("env", "difference"),
    [
        ("CartPole-v1", r"observation space is Box.*\(4,\).*dataset's is Box.*\(2,\)"),
        (
            lambda: gym.wrappers.TransformAction(Sides(), int, gym.spaces.Discrete(5)),
            r"action space is Discrete\(5\), and this dataset's is Discrete\(2\)",
        ),
    ],
)
def test_space_mismatch_error_names_difference(env, difference):
    with pytest.raises(ogive.OgiveError, match=difference):
        make_small_agent("dqn", env, demonstrations=record_sides_dataset())


def test_missing_partial_or_corrupt_dataset_is_rejected():
    dataset = record_sides_dataset()
    with pytest.raises(ogive.OgiveError, match="minari list local"):
        make_small_agent("dqn", demonstrations="toy/other-v0")
    with pytest.raises(ogive.OgiveError, match="a part of a dataset"):
        make_small_agent(
            "dqn", demonstrations=dataset.filter_episodes(lambda episode: episode.id < 3)
        )
    directory = Path(dataset.storage.data_path)
    (directory / "main_data.hdf5").write_bytes(b"cut short")
    with pytest.raises(ogive.OgiveError, match="Cannot read episode 0"):
        make_small_agent("dqn", demonstrations=directory)
    metadata = json.loads((directory / "metadata.json").read_text())
    del metadata["action_space"]
    (directory / "metadata.json").write_text(json.dumps(metadata))
    with pytest.raises(ogive.OgiveError, match="does not hold its spaces"):
        make_small_agent("dqn", demonstrations=directory)


@pytest.mark.parametrize("wrapped", [False, True])
def test_demonstration_budget_does_not_leak_return(wrapped):
    rewards = itertools.cycle([1, 2, 4, 8])
    env, settings = Bandit(lambda *_: next(rewards)), {"risk": "cvar:0.5", "risk_scope": "episode"}
    env = make_small_agent("qrdqn", **settings).wrap(env) if wrapped else env
    settings["demonstrations"] = record_dataset(env, lambda _: 0)
    replay = make_small_agent("qrdqn", lambda: Bandit(max), **settings)._state.trainer._data
    batch, _ = replay.sample_batches(1, 1, np.random.default_rng(0))
    pairs = zip(batch.obs["budget"].ravel(), batch.reward.ravel(), strict=True)
    assert set(pairs) == {(8, 1), (1, 2), (2, 4), (4, 8)}
