"""Calibration, on critics whose predictions are written by hand."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import TimeLimit
from odd_envs import Counter
from scipy import stats
from toy_tasks import Bandit, make_small_agent

import ogive
import ogive.tasks
from ogive.evaluation import outcomes, scoring
from ogive.evaluation.evaluate import Evaluation
from ogive.networks.policy import PolicyStep

BELL = stats.norm.ppf((np.arange(32) + 0.5) / 32)


def make_stub(env, values, **given):
    """An agent that takes action 0, and predicts `values(observation)` with equal weights."""

    def returns(obs, action):
        rows = np.array([values(each) for each in obs["observation"]], float)
        return rows, np.full(rows.shape, 1 / rows.shape[1])

    def step(obs, rng):
        return PolicyStep(np.zeros(len(obs["observation"]), int), None, {})

    predictor = make_small_agent("qrdqn", env, **given)._state.predictor
    predictor.predict_returns, predictor.step = returns, step
    return predictor


def calibrate_stub(env, values, episodes, **given):
    return ogive.calibrate(make_stub(env, values, **given), env, episodes)


def make_normal_env():
    return Bandit(lambda _, rng: rng.normal())


def test_true_critic_is_calibrated():
    check = calibrate_stub(make_normal_env, lambda _: BELL, 2000)
    assert check.faults == ()
    assert check.notes == ("This agent has no forecast, so the predictions are its critic's.",)
    assert stats.kstest(check.pit, "uniform").pvalue > 0.01
    assert check.coverage(0.9) == pytest.approx(np.mean(abs(check.realised) < 1.645), abs=0.005)
    assert (check.coverage(0), check.coverage(1)) == (0, 1)
    assert check.crps() == pytest.approx(1 / np.sqrt(np.pi), abs=0.03)
    predicted, realised = check.cvar(0.1)
    assert realised.low < np.sort(check.realised)[:200].mean() == pytest.approx(realised)
    assert predicted == pytest.approx(-1.72, abs=0.01)
    assert "no fault found" in repr(check)


@pytest.mark.parametrize(
    ("values", "fault"),
    [
        (BELL / 2, "too narrow"),
        (BELL * 2, "too wide"),
        (BELL + 0.6, "too high"),
        (BELL - 3, "too low"),
    ],
)
def test_narrow_wide_and_shifted_critics_are_flagged(values, fault):
    check = calibrate_stub(make_normal_env, lambda _: values, 500)
    assert check.faults == (fault,)
    assert f"the predictions are {fault}" in repr(check)


@pytest.mark.parametrize(("losses", "faults"), [(3, ()), (0, ("too high",))])
def test_pit_is_randomized_at_approximate_atoms(losses, faults):
    def bet():
        return Bandit(lambda _, rng: -2 if rng.random() < 0.1 else 1)

    atoms = np.repeat([-1.98, 1.01], [losses, 30 - losses]) + np.linspace(0, 0.01, 30)
    check = calibrate_stub(bet, lambda _: atoms, 4000)
    assert check.faults == faults
    assert (stats.kstest(check.pit, "uniform").pvalue > 0.01) == (not faults)


def test_return_bootstraps_at_truncation_but_not_termination():
    cut = calibrate_stub(lambda: Counter(2, truncate=True), lambda x: [8 * x[0]], 1, gamma=0.5)
    assert cut.realised.tolist() == [1 + 2 / 2 + 16 / 4, 2 + 16 / 2]
    assert "38% of the realised returns" in cut.notes[-1]
    ended = calibrate_stub(lambda: Counter(2), lambda x: [8], 100, gamma=0.5, clip_rewards=True)
    assert ended.realised[:2].tolist() == [1.5, 1]
    assert ended.notes[1] == "Returns are of clipped rewards, as in training."
    assert ended.notes[2].startswith("Every episode is the same")
    horizon = {"gamma": 0.5, "time_limit": "horizon"}
    check = calibrate_stub(lambda: TimeLimit(Counter(9), 2), lambda x: [8], 1, **horizon)
    assert check.realised.tolist() == [2, 2]


def test_intervals_resample_whole_episodes():
    class Late(Counter):
        def step(self, action):
            observation, _, terminated, *rest = super().step(action)
            return observation, terminated and self.np_random.normal(), terminated, *rest

    short, long = (
        calibrate_stub(lambda n=n: Late(n), lambda _: BELL, 100, gamma=1) for n in (1, 30)
    )
    assert long.coverage(0.5).as_dict() == pytest.approx(short.coverage(0.5).as_dict())
    assert long.coverage(0.5).high - long.coverage(0.5).low > 0.15


def test_long_runs_are_subsampled_evenly(monkeypatch):
    monkeypatch.setattr(outcomes, "MAX_STORED_STEPS", 100)
    check = calibrate_stub(lambda: Counter(16), lambda x: x, 30, gamma=0)
    assert (check.realised == check.predicted.mean() + 1).all()
    starts, *later = np.bincount(check.predicted.mean().astype(int))
    assert (starts, len(later), set(later)) == (30, 15, {3, 4})  # an eighth of the episodes


def test_crps_matches_integral():
    z = ogive.Distribution([[3, 0, 1]], [2, 1, 1])
    assert scoring.compute_crps(z, np.array([2.0])) == pytest.approx(0.25**2 + 0.5**2 + 0.5**2)


def test_small_tail_sample_warns():
    check = calibrate_stub(make_normal_env, lambda _: BELL, 40)
    assert "Play 100 or more" in check.notes[1]
    assert "too few to judge" in repr(calibrate_stub(make_normal_env, lambda _: BELL + 9, 3))
    for result in (check, Evaluation(np.arange(40.0), np.ones(40, int))):
        with pytest.warns(UserWarning, match="holds 2 of 40. Play 200"):
            result.cvar(0.05)


def test_evaluation_tail_statistics_have_intervals():
    result = Evaluation(np.arange(1.0, 401), np.ones(400, int))
    median, cvar = result.quantile(0.5), pickle.loads(pickle.dumps(result.cvar(0.1)))
    assert (median, cvar) == pytest.approx((200, 20.5))
    # A uniform sample's median has a std of its range over twice the root of its size.
    assert (median.low, median.high) == pytest.approx((200 - 19.6, 200 + 19.6), abs=3)
    assert 10 < cvar.low < cvar < cvar.high < 31


def test_plots_match_statistics():
    check = calibrate_stub(lambda: Counter(3), lambda x: x + BELL, 5, gamma=1)
    median, realised = check.plot_fan(4).lines
    assert realised.get_ydata().tolist() == [6, 5, 3]
    assert median.get_ydata() == pytest.approx([0, 1, 2], abs=0.05)
    assert [len(ax.lines) for ax in check.plot().axes] == [2, 1, 2]
    (line,) = ogive.Distribution([4, 1], [3, 1]).plot().lines
    assert line.get_xydata().tolist() == [[1, 0], [1, 0.25], [4, 1]]
    with pytest.raises(ogive.OgiveError, match="numbered 0 to 4"):
        check.plot_fan(5)


def test_scalar_head_is_rejected():
    with pytest.raises(ogive.OgiveError, match="no distribution to check"):
        calibrate_stub(lambda: gym.make("ogive/Bet-v0"), lambda _: [0], 5, head="scalar")
