"""JAX environments: the contents of a compiled rollout, and parity with NumPy environments."""

from typing import NamedTuple

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from extras import require_extra
from gymnasium import spaces
from scipy.stats import ks_2samp
from toy_tasks import Sides, assert_solves_sides, have_same_weights, make_small_agent, train_and_log

import ogive
import ogive.tasks
from ogive import OgiveError, from_gymnax
from ogive.actors.exploration import TrainingProgress


class Params(NamedTuple):
    max_steps_in_episode: int = 3
    pay: float = 1.0


class Count:
    """Observes the time and a random sample. The reward is the time. Action 1 ends step 2."""

    default_params = Params()

    def observation_space(self, params):
        return Sides.observation_space

    def action_space(self, params):
        return spaces.Discrete(2)

    def reset(self, key, params):
        state = jnp.array([0, jax.random.uniform(key)])
        return state, state

    def step_env(self, key, state, action, params):
        state = state.at[0].add(1)
        return state, state, params.pay * state[0], (state[0] == 2) & (action == 1), {"t": state[0]}

    def step(self, key, state, action, params):
        final, state, reward, terminated, info = self.step_env(key, state, action, params)
        truncated = state[0] >= params.max_steps_in_episode
        state = jnp.where(terminated | truncated, self.reset(key, params)[1], state)
        return state, state, reward, terminated, truncated, info | {"final_observation": final}


class OldCount(Count):
    """As before gymnax 1.0."""

    def step_env(self, key, state, action, params):
        *results, terminated, info = super().step_env(key, state, action, params)
        return *results, terminated | (results[1][0] >= params.max_steps_in_episode), info

    def step(self, key, state, action, params):
        _, _, *others = self.step_env(key, state, action, params)
        return *self.reset(key, params), *others


class JaxSides(Count):
    def __init__(self, continuous=False):
        self.continuous = continuous

    def action_space(self, params):
        return spaces.Box(0, 4, (1,)) if self.continuous else spaces.Discrete(2)

    def reset(self, key, params):
        state = jnp.array([jax.random.rademacher(key, ()), -1.0])
        return state, state

    def step_env(self, key, state, action, params):
        side, terminated = state[0], state[0] == 0
        payoff = 1 - abs(action[0] - 2 - side) / 3 if self.continuous else 2 * action - 1 == side
        after = jnp.array([0.0, payoff])
        return after, after, terminated * state[1], terminated, {}


def collect_rollout(agent):
    trainer = agent._state.trainer
    trainer.start_collecting()
    return trainer.collector.collect_rollout(trainer.predictor().model, 32, TrainingProgress(0, 1))


@pytest.mark.parametrize("env_class", [Count, OldCount])
def test_truncation_keeps_final_observation_and_does_not_terminate(env_class):
    collected = collect_rollout(make_small_agent("dppo", env_class(), log_info="t"))
    steps, ended = collected.trajectory, collected.ended
    (time, draw), (next_time, next_draw) = (x["observation"].T for x in (steps.obs, steps.next_obs))
    assert (
        (next_time == time + 1).all()
        and (next_draw == draw).all()
        and (steps.reward == next_time.T).all()
    )
    assert (steps.terminated == ((next_time.T == 2) & (steps.action == 1))).all()
    assert (ended == steps.terminated | (next_time.T == 3)).all() and (
        steps.first == (time.T == 0)
    ).all()
    assert len(set(draw[time == 0])) == steps.first.sum()
    ends = {(x.score, x.length, x.terminated, x.info["t_last"]) for x in collected.episodes}
    assert ends == {(3, 2, True, 2), (6, 3, False, 3)}


def test_compiled_rollout_updates_budget_time_left_and_carry(skip_updates):
    agent = make_small_agent("dppo", (Count(), Params(pay=0.5)), risk="cvar:0.5", memory="gru")
    collect_rollout(agent)
    steps = collect_rollout(agent).trajectory
    time, _, time_left = np.moveaxis(steps.next_obs["observation"], -1, 0)
    assert time_left == pytest.approx(1 - time / 3) and steps.terminated[time == 3].all()
    budget, after = steps.obs["budget"][..., 0], steps.next_obs["budget"][..., 0]
    assert np.median(abs(budget - steps.reward - after)) < 1e-6 and budget[steps.first].std() > 0.1
    continues = ~steps.first[1:]
    for name in ("budget", "carry"):
        assert (steps.obs[name][1:][continues] == steps.next_obs[name][:-1][continues]).all()
    assert not steps.obs["carry"][steps.first].any() and steps.obs["carry"][1:][continues].any()
    assert "train/approx_kl" in train_and_log(agent, 1)[-1]


def test_jax_task_shares_env_kwargs_and_changed_kwargs_restart_episodes(tmp_path, skip_updates):
    jax_env = "ogive/LiquidationJax-v0"
    make_small_agent("dppo", jax_env, env_kwargs={"trades": 7}).learn(1).save(
        file := tmp_path / "agent.ogive"
    )
    assert set(ogive.evaluate(ogive.load(file), "ogive/Liquidation-v0", 2).lengths) == {7}
    with pytest.warns(UserWarning, match="fresh ones begin"):
        episodes = collect_rollout(ogive.load(file, jax_env, env_kwargs={"trades": 2})).episodes
    assert {each.length for each in episodes} == {2}


@pytest.mark.parametrize(
    ("algo", "steps"),
    [
        ("dppo", 8000),
        ("qrdqn", 2000),
        pytest.param("rainbow", 3000, marks=pytest.mark.slow),
        pytest.param("d4pg", 3000, marks=pytest.mark.slow),
    ],
)
def test_each_learner_learns_and_resumes_exactly(algo, steps, tmp_path):
    env = JaxSides(continuous=algo == "d4pg")
    agent = make_small_agent(algo, env, total_steps=steps).learn(steps - 1100)
    agent.save(tmp_path / "early.ogive")
    assert have_same_weights(ogive.load(tmp_path / "early.ogive", env).learn(), agent.learn())
    assert_solves_sides(agent, lambda: from_gymnax(env))


def test_policies_share_random_numbers_and_user_wrapper_is_applied():
    policies = {"stop": lambda obs: int(obs[1] < 0.5), "same": lambda obs: int(2 * obs[1] < 1)}
    table = ogive.compare(policies, Count(), 40)
    assert set(table["stop"].returns) == {3, 6}
    assert (table["stop"].returns == table["same"].returns).all()

    def make_doubled_env():
        return gym.wrappers.TransformReward(from_gymnax(Count()), lambda reward: 2 * reward)

    assert set(ogive.evaluate(policies["stop"], make_doubled_env, 20).returns) == {6, 12}


def test_observation_mask_restricts_actions():
    class Masked(Count):
        def observation_space(self, params):
            return spaces.Dict(seen=Sides.observation_space, action_mask=spaces.MultiBinary(2))

        def reset(self, key, params):
            return self.observe(state := super().reset(key, params)[1]), state

        def step(self, *args):
            _, state, *others, info = super().step(*args)
            final = {"final_observation": self.observe(info["final_observation"])}
            return self.observe(state), state, *others, final

        def observe(self, state):
            return {"seen": state, "action_mask": jnp.array([state[1] < 0.5, state[1] >= 0.5])}

    steps = collect_rollout(make_small_agent("dppo", Masked())).trajectory
    assert (steps.action == (steps.obs["observation['seen']"][..., 1] >= 0.5)).all()


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda x: (*x[:2], x[2] / 0, *x[3:]), "At steps 1 to 512, the reward is inf"),
        (lambda x: (*x[:5], {"final_observation": x[0][:1]}), r"has shape \(1,\), not \(2,\)"),
        (lambda x: (x[0], x[1].astype(int), *x[2:]), "shapes and types must be constant"),
        (lambda x: (*x[:5], {}), "hides how an episode ended"),
        (lambda x: (*x[:5], x[5] | {"action_mask": 1}), "Put it in a Dict observation"),
    ],
)
def test_invalid_step_error_names_cause(corrupt, message):
    faulty = type("Faulty", (Count,), {"step": lambda *args: corrupt(Count.step(*args))})
    with pytest.raises(OgiveError, match=message):
        make_small_agent("dppo", faulty).learn(1)


def test_gymnax_ids_accept_parameters_and_use_presets(skip_updates):
    require_extra("gymnax")
    settings = {"env_kwargs": {"max_steps_in_episode": 5}}
    with jax.numpy_rank_promotion("allow"):
        rows = train_and_log(make_small_agent("dppo", "gymnax/CartPole-v1", **settings), 1)
    assert rows[-1]["rollout/ep_len_mean"] == 5
    game = ogive.Agent("dqn", "gymnax/Breakout-MinAtar", buffer_size=1000)
    assert game.config.image_encoder == "pooled"
    with pytest.raises(OgiveError, match="Did you mean gymnax/CartPole-v1"):
        ogive.Agent("dppo", "gymnax/Cartpole")
    with pytest.raises(OgiveError, match=r"no parameter 'pays'\. Did you mean 'pay'"):
        ogive.Agent("dppo", Count(), env_kwargs={"pays": 2})


@pytest.mark.parametrize(
    ("task", "actions", "kwargs", "noiseless_kwargs"),
    [
        ("LostSales", [3, 9, 0, 7], {"lead": 3, "cap": 12, "periods": 8}, {"rate": 0}),
        ("Liquidation", [[0.3], [0.6]], {}, {"volatility": 0}),
        ("GammaHedge", [[0.2], [0.7]], {"days": 8, "hedge_days": 3}, None),
    ],
)
def test_jax_task_matches_numpy_task(task, actions, kwargs, noiseless_kwargs):
    def record_episodes(name, episodes, changes):
        """Return rewards and observations, indexed by episode and step."""

        def policy(obs):
            return actions[int(obs[-1]) % len(actions)]

        logs = ogive.record(policy, f"ogive/{name}-v0", episodes, 0, env_kwargs=kwargs | changes)
        columns = np.column_stack(
            [logs.reward, logs.get_observation_pairs(slice(None))[0]["observation"]]
        )
        return columns.reshape(episodes, -1, columns.shape[1])

    actual, expected = (record_episodes(name, 400, {}) for name in (f"{task}Jax", task))
    actual, expected = (np.dstack([x, x.cumsum(axis=1)])[:, [1, -1]] for x in (actual, expected))
    tolerance = 1e-5 * abs(expected).max(axis=0)  # for float32
    assert ks_2samp(actual + tolerance, expected, "greater").pvalue.min() > 1e-4
    assert ks_2samp(actual - tolerance, expected, "less").pvalue.min() > 1e-4
    if noiseless_kwargs:
        assert record_episodes(f"{task}Jax", 1, noiseless_kwargs) == pytest.approx(
            record_episodes(task, 1, noiseless_kwargs), rel=1e-5
        )


def test_jax_gamma_hedge_matches_numpy_on_same_prices():
    jax_env, task = (
        gym.make(f"ogive/GammaHedge{x}-v0", arrivals=0, hedge_days=3) for x in ("Jax", "")
    )
    (obs, _), _ = jax_env.reset(seed=0), task.reset(seed=0)
    daily = task.unwrapped.daily
    for _ in range(30):
        price, (obs, reward, *_) = obs[0], jax_env.step(np.float32([0.7]))
        draw = np.log(float(obs[0]) / float(price)) / daily + daily / 2
        rng_methods = {
            "standard_normal": lambda x=draw: x,
            "poisson": int,
            "binomial": lambda *_: 0,
        }
        task.unwrapped.np_random = type("FixedRng", (), rng_methods)
        expected, expected_reward, *_ = task.step([0.7])
        assert [*obs, reward] == pytest.approx([*expected, expected_reward], rel=2e-3, abs=2e-3)


class AddHundred:
    """As gymnax's wrappers are written: it transforms the returned observation alone."""

    def __init__(self, env):
        self._env = env

    def __getattr__(self, name):
        return getattr(self._env, name)

    def reset(self, key, params):
        obs, state = self._env.reset(key, params)
        return obs + 100, state

    def step(self, key, state, action, params):
        obs, *others = self._env.step(key, state, action, params)
        return obs + 100, *others


class TruncateAfterOneStep(AddHundred):
    """Ends and resets every episode after one step, as a wrapper with its own time limit does."""

    def step(self, key, state, action, params):
        final, _, reward, terminated, _, info = super().step(key, state, action, params)
        info |= {"final_observation": final}
        return *self.reset(key, params), reward, terminated, True, info


@pytest.mark.parametrize(
    ("make_env", "offset"),
    [
        (lambda: AddHundred(Count()), 100),
        (lambda: AddHundred(AddHundred(OldCount())), 200),
        (lambda: TruncateAfterOneStep(Count()), 100),
    ],
)
def test_wrapper_transforms_every_observation_including_the_final_one(make_env, offset):
    collected = collect_rollout(make_small_agent("dppo", make_env))
    rollout = collected.trajectory
    time, next_time = (obs["observation"][..., 0] for obs in (rollout.obs, rollout.next_obs))
    assert collected.ended.any() and (time[rollout.first] == offset).all()
    assert (next_time == time + 1).all()


def test_gymnax_wrappers_keep_their_own_transformation():
    require_extra("gymnax")
    import gymnax
    from gymnax.wrappers import FlattenObservationWrapper, LogWrapper

    env = from_gymnax(
        AddHundred(LogWrapper(FlattenObservationWrapper(gymnax.make("Catch-bsuite")[0])))
    )
    env.reset(seed=0)
    steps = [env.step(0) for _ in range(9)]
    assert [step[2] for step in steps] == [False] * 8 + [True]
    assert all(obs.shape == (50,) and obs.min() == 100 for obs, *_ in steps)
    assert steps[-1][0][:45].max() == 100  # the ball is in the last row, not reset to the first
