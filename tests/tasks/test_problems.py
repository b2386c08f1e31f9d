"""Checks the tail-risk tasks against worked examples and published results."""

import runpy
from pathlib import Path

import gymnasium as gym
import pytest

import ogive
import ogive.tasks
from ogive.tasks.gamma_hedge import compute_black_scholes

ANSWERS = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/tail_answers.py"))
sample_returns = ANSWERS["totals"]


def test_orders_arrive_fifo_and_stock_is_capped():
    env = gym.make("ogive/LostSales-v0", rate=0, lead=3, periods=4, start=2, cap=12)
    assert env.reset()[0].tolist() == [2, 0, 0, 4]
    steps = [env.step(order) for order in (5, 7, 1, 0)]
    assert [step[0].tolist() for step in steps[1:]] == [[2, 5, 7, 2], [7, 7, 1, 1], [12, 1, 0, 0]]
    assert [step[1:3] for step in steps] == [(-2, False)] * 3 + [(-7, True)]


def test_lost_sales_incur_penalty_and_infinite_horizon_truncates():
    env = gym.make("ogive/LostSales-v0", start=0, periods=None, time_limit=2, rate=50)
    assert env.reset(seed=0)[0].tolist() == [0]
    (_, reward, *_, info), last = env.step(0), env.step(0)
    assert reward == -39 * info["lost"] < 0 and last[2:4] == (False, True)


def test_lost_sales_solver_and_simulation_match_known_costs(monkeypatch):
    compute_cost = ANSWERS["best_sales_cost"]
    excess = ANSWERS["least_excess"](ANSWERS["LostSales"]())  # solved once, for both levels
    monkeypatch.setitem(compute_cost.__globals__, "least_excess", lambda _: excess)
    best = [compute_cost(alpha) for alpha in (1, 0.1)]
    assert best == pytest.approx([154.69, 222.16], abs=0.01)
    distribution = sample_returns("LostSales", ANSWERS["order_up_to"](16), 3000)
    assert (-distribution.mean(), -distribution.cvar(0.1)) == pytest.approx(
        (154.69, 295.89), rel=0.03
    )


def test_black_scholes_matches_reference_values():
    # With no interest, a call at the money is worth S (2 Φ(σ√T / 2) - 1).
    assert compute_black_scholes(100.0, 100.0, 0.2) == pytest.approx(
        (7.9656, 0.53983, 0.019848), rel=1e-4
    )


def test_gamma_hedging_reduces_risk_at_a_cost():
    unhedged, free_hedge, costly_hedge = (
        sample_returns("GammaHedge", ANSWERS["constant_share"](fraction), 300, cost=cost)
        for fraction, cost in ((0, 0.02), (1, 0), (1, 0.02))
    )
    assert abs(unhedged.mean()) < 3 * unhedged.std() / 300**0.5 and unhedged.cvar(0.05) < -28
    assert free_hedge.std() < unhedged.std() / 5 and abs(free_hedge.mean()) < 0.25
    assert costly_hedge.cvar(0.05) == pytest.approx(-21.1, abs=1.5)  # Cao et al.


def test_expired_options_are_removed_from_book():
    env = gym.make("ogive/GammaHedge-v0", client_days=2, arrivals=0, days=4)
    env.reset(seed=0)
    steps = [env.step([0]) for _ in range(4)]
    assert [step[0][1] for step in steps[1:]] == [0] * 3 and steps[3][1] == 0


def test_fixed_schedule_cost_matches_closed_form():
    distribution = sample_returns("Liquidation", lambda observation: [1 / observation[2]], 5000)
    assert -distribution.cvar(0.05) == pytest.approx(2_809_109, rel=0.04)
    assert ANSWERS["best_schedule_cost"](0.05) == pytest.approx(2_059_886, abs=1)
    deterministic = sample_returns(
        "Liquidation", lambda observation: [1 / observation[2]], 1, volatility=0
    )
    assert -deterministic.mean() == pytest.approx(62_500 + 500_000 + 100_000)


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        ("LostSales", {"lead": 0}),
        ("GammaHedge", {"volatility": 0}),
        ("Liquidation", {"price": "5"}),
    ],
)
def test_invalid_argument_error_names_parameter(name, kwargs):
    with pytest.raises(ogive.OgiveError, match=f"{next(iter(kwargs))} must be"):
        gym.make(f"ogive/{name}-v0", **kwargs)
