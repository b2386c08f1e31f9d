"""`baseline=`: the agent starts from the user's policy, and is never deployed below its clone."""

import gymnasium as gym
import numpy as np
import pytest
from toy_tasks import (
    STARTS,
    Doors,
    ImageRecall,
    Recall,
    Sides,
    have_same_weights,
    make_small_agent,
)

import ogive
from ogive.config.risk import Risk
from ogive.environments.options import EnvOptions
from ogive.environments.source import EnvSource
from ogive.evaluation.evaluate import Evaluation
from ogive.imitation.record import CLONE, BaselineRecord
from ogive.imitation.teacher import Teacher


def choose_side(observation):
    return int(observation[0] > 0)


def choose_right(observation):
    return 1


def choose_half_side(observation):
    return [observation[0] / 2]


@pytest.fixture(autouse=True, scope="module")
def short_phases():
    """These tasks need few cloning updates and evaluation episodes."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ogive.imitation.dagger.ROLLOUT_COUNT", 5)
        patch.setattr("ogive.imitation.hook.MAX_EPISODES", 200)
        yield


def get_gain(agent):
    return agent.baseline_comparison.difference("agent", "baseline", "mean")


@pytest.fixture(scope="module")
def improved(tmp_path_factory):
    """An agent that started from a rule that is right half of the time, and its run directory."""
    out = tmp_path_factory.mktemp("baseline") / "run"
    return make_small_agent("dppo", baseline=choose_right, out=out).learn(8000), out


def test_agent_improves_on_poor_baseline_in_held_out_episodes(improved):
    agent, _ = improved
    assert agent.baseline_comparison["agent"].mean() == 1
    assert get_gain(agent) == pytest.approx(0.5, abs=0.1)
    assert agent.steps == pytest.approx(8000, abs=512)


def test_checkpoint_keeps_comparison_and_trains_on_without_baseline(improved, tmp_path):
    agent, out = improved
    agent.save(tmp_path / "policy.ogive", policy_only=True)
    assert get_gain(ogive.load(tmp_path / "policy.ogive")) == get_gain(agent)
    assert get_gain(ogive.load(out, Sides).learn(512)) == get_gain(agent)


def test_comparison_is_dropped_in_another_environment_unless_baseline_is_given(improved):
    _, out = improved
    assert ogive.load(out, Doors).baseline_comparison is None
    assert ogive.load(out, Sides, eval_env=Doors).baseline_comparison is None
    comparison = ogive.load(out, Doors, baseline=choose_right).learn(512).baseline_comparison
    assert comparison["baseline"].mean() == pytest.approx(5, abs=0.7)


def test_clone_is_deployed_when_fine_tuning_fails_and_training_continues_exactly(tmp_path):
    def make_agent():
        settings = {"learning_rate": 1.0, "total_steps": 4000, "cloning_steps": 1000}
        return make_small_agent("dppo", baseline=choose_side, **settings)

    interrupted = make_agent().learn(2000)
    assert get_gain(interrupted) == 0
    assert interrupted._state.baseline_record.deployed == CLONE
    interrupted.save(tmp_path / "agent.ogive")
    resumed, whole = ogive.load(tmp_path / "agent.ogive", Sides).learn(), make_agent().learn()
    assert get_gain(resumed) == 0
    for name, array in whole._state.baseline_record.snapshots["latest"].items():
        np.testing.assert_array_equal(
            resumed._state.baseline_record.snapshots["latest"][name], array
        )
    assert have_same_weights(resumed, whole)


@pytest.mark.parametrize(
    ("algo", "baseline"),
    [
        ("qrdqn", choose_side),
        ("d4pg", choose_half_side),
        pytest.param("c51", choose_side, marks=pytest.mark.slow),
        pytest.param("dtrpo", choose_side, marks=pytest.mark.slow),
        pytest.param("xqc", choose_half_side, marks=pytest.mark.slow),
    ],
)
def test_learner_matches_optimal_baseline_on_an_instance(algo, baseline):
    env = Sides(continuous=baseline is choose_half_side)
    agent = make_small_agent(algo, env, baseline=baseline, num_envs=1).learn(2000)
    assert get_gain(agent) > -0.01
    assert agent.return_distribution(STARTS[0]).mean() == pytest.approx(0.95, abs=0.2)


def test_q_learner_acts_as_baseline_when_call_ends_with_cloning():
    agent = make_small_agent("qrdqn", baseline=choose_side, total_steps=2000).learn(1)
    assert agent.predict(STARTS, deterministic=True)[0].tolist() == [0, 1]


class Endless(Sides):
    def step(self, action):
        return STARTS[0], 0.0, False, False, {}


def test_run_finishes_without_comparison_where_episodes_never_end(monkeypatch):
    monkeypatch.setattr("ogive.evaluation.callable_policy.MAX_EPISODE_STEPS", 50)
    agent = make_small_agent("dppo", Endless, baseline=choose_right, eval_max_steps=50)
    with pytest.warns(UserWarning, match="left out of the comparison"):
        assert agent.learn(1000).baseline_comparison is None


class RememberSide:
    """A policy with a state, in the form of Stable-Baselines3's."""

    def predict(self, observation, state=None, action_masks=None):
        side = state if state is not None else int(observation["image"][0, 1, 2] > 0)
        return side * int(action_masks[1]), side


@pytest.mark.slow
def test_recurrent_risk_averse_agent_clones_stateful_baseline_under_masks():
    settings = {"memory": "gru", "memory_size": 16, "risk": "cvar:0.5"}
    agent = make_small_agent("dppo", ImageRecall, baseline=RememberSide(), **settings).learn(6000)
    assert agent.baseline_comparison["baseline"].mean() == pytest.approx(1.5, abs=0.15)
    assert get_gain(agent) == 0


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["qrdqn", "d4pg"])
def test_off_policy_agent_with_memory_and_budget_starts_from_baseline(algo):
    def make_env():
        return gym.wrappers.TimeLimit(Sides(continuous=algo == "d4pg"), 1 + (algo == "qrdqn"))

    settings = {"memory": "gru", "memory_size": 16, "risk": "cvar:0.5", "time_limit": "truncation"}
    baseline = choose_half_side if algo == "d4pg" else choose_side
    agent = make_small_agent(algo, make_env, baseline=baseline, gamma=0.9, **settings).learn(2000)
    assert get_gain(agent) == pytest.approx(0, abs=0.02)


@pytest.mark.slow
def test_baseline_works_with_actors():
    agent = make_small_agent("dppo", Sides, baseline=choose_right, num_actors=2).learn(8000)
    assert get_gain(agent) == pytest.approx(0.5, abs=0.1)


def ask_teacher(baseline, env, **options):
    envs = EnvSource(env).open(1, EnvOptions(**options))
    teacher = Teacher(baseline, envs, has_time_left=bool(options))
    return teacher.select_actions(envs.reset(0), np.ones(1, bool))


@pytest.mark.parametrize(
    ("baseline", "env", "message"),
    [
        (lambda observation: 2, Sides, r"answered 2, and the action lies outside Discrete\(2\)"),
        (lambda observation: [1.5], lambda: Sides(True), "the action lies outside Box"),
        (lambda observation: [np.nan], lambda: Sides(True), "must hold finite numbers"),
        (lambda observation: 1, ImageRecall, "the action mask forbids it"),
        (lambda observation: observation[7], Sides, "The baseline raised IndexError"),
    ],
)
def test_invalid_baseline_action_is_named(baseline, env, message):
    with pytest.raises(ogive.OgiveError, match=message):
        ask_teacher(baseline, env)


def test_baseline_sees_its_own_observation_without_time_left():
    def make_env():
        return gym.wrappers.TimeLimit(Recall(), 10)

    assert ask_teacher(lambda x: len(x) - 1, make_env, time_limit="horizon") == [1]


def test_agent_is_a_baseline(improved):
    agent, _ = improved
    side = Sides().reset(seed=int(np.random.SeedSequence([0, 0, 0]).generate_state(1)[0] >> 1))[0]
    assert ask_teacher(agent, Sides) == [choose_side(side)]


def test_failing_baseline_stops_run_before_training_and_is_needed_to_resume(tmp_path):
    agent = make_small_agent("dppo", baseline=lambda observation: 1 / 0, out=tmp_path / "run")
    with pytest.raises(ogive.OgiveError, match="The baseline raised ZeroDivisionError"):
        agent.learn(2000)
    assert agent.steps == 0
    with pytest.raises(ogive.OgiveError, match="has not yet cloned its baseline"):
        ogive.load(tmp_path / "run", Sides).learn(2000)


def test_baseline_is_refused_where_it_cannot_be_used(tmp_path):
    with pytest.raises(ogive.OgiveError, match="A policy must be"):
        make_small_agent("dppo", baseline="rules:order")
    with pytest.raises(ogive.OgiveError, match="needs a simulator"):
        make_small_agent("qrdqn", ogive.record(choose_side, Sides, 20), baseline=choose_side)
    make_small_agent("dppo").save(tmp_path / "agent.ogive")
    with pytest.raises(ogive.OgiveError, match="has started already"):
        ogive.load(tmp_path / "agent.ogive", Sides, baseline=choose_side)


@pytest.mark.parametrize(
    ("gain", "verdict"), [(1, "is better than"), (-1, "is WORSE than"), (0, "does not clearly")]
)
def test_verdict_follows_paired_interval(gain, verdict):
    rng, record, lengths = np.random.default_rng(0), BaselineRecord(), np.ones(200, int)
    returns, noise = rng.normal(0, 50, 200), rng.normal(0, 1, 200)
    record.set_evaluation("baseline", Evaluation(returns, lengths))
    record.set_evaluation("agent", Evaluation(returns + gain + noise - noise.mean(), lengths))
    assert record.describe(Risk()).startswith(f"The agent {verdict}")


def test_deterministic_simulator_gets_verdict_without_interval():
    record, ones = BaselineRecord(), np.ones(20, int)
    record.set_evaluation("baseline", Evaluation(100.0 * ones, ones, clusters=0 * ones))
    record.set_evaluation("agent", Evaluation(10.0 * ones, ones, clusters=0 * ones))
    assert record.describe(Risk()).startswith("The agent is WORSE than")


def test_train_command_ends_with_comparison(command, tmp_path, skip_updates):
    (tmp_path / "my_rules.py").write_text("def bet(observation):\n    return 1\n")
    sizes = "--set hidden_sizes=[16,16] --set num_quantiles=16 --set forecast_share=0"
    output = command(f"train dppo ogive/Bet-v0 --steps 2000 --baseline my_rules:bet {sizes}")
    assert "The agent does not clearly differ from the baseline: its mean is 0." in output
