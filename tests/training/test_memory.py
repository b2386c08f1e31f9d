"""Recurrent agents."""

import equinox as eqx
import jax
import numpy as np
import pytest
from toy_tasks import WAIT, ImageRecall, Recall, have_same_weights, make_small_agent

import ogive
from ogive.core.observations import CARRY, PREVIOUS
from ogive.replay.sequences import encode_previous_actions

MEMORY = {"memory": "gru", "memory_size": 8, "sequence_length": 4}


def make_episode_observations(side):
    """Return the observations of an episode, for a batch of `side` values."""
    side = np.float32(side)
    return [np.stack([side * (t == 0), 0 * side + (t == WAIT)], -1) for t in range(WAIT + 1)]


def make_recurrent_agent(algo, **settings):
    return make_small_agent(algo, lambda: Recall(algo == "d4pg"), **MEMORY | settings)


@pytest.mark.parametrize(
    ("algo", "steps", "settings"),
    [
        pytest.param("dppo", 10_000, {}, marks=pytest.mark.slow),
        ("qrdqn", 4000, {"train_freq": 4, "hidden_sizes": (32, 32)}),
        pytest.param(
            "qrdqn",
            6000,
            {"priority": "dual", "train_freq": 4, "hidden_sizes": (32, 32)},
            marks=pytest.mark.slow,
        ),
        pytest.param("d4pg", 6000, {}, marks=pytest.mark.slow),
    ],
)
def test_recurrent_agent_uses_history_and_resumes_exactly(algo, steps, settings, tmp_path):
    def env():
        return Recall(algo == "d4pg")

    agent = make_recurrent_agent(algo, total_steps=steps, **settings).learn(steps - 512)
    agent.save(tmp_path / "agent.ogive")
    assert have_same_weights(agent.learn(), ogive.load(tmp_path / "agent.ogive", env).learn())
    left, right = np.sort(ogive.evaluate(agent, env, episodes=40).returns)[[0, -1]]
    assert left > 0.85 and right > 1.75
    *earlier, last = make_episode_observations([-1, 1])
    state = None
    for observation in earlier:
        _, state = agent.predict(observation, state, deterministic=True)
    predicted = agent.return_distribution(last, state=state).mean()
    assert predicted == pytest.approx([left, right], abs=0.15)


@pytest.mark.parametrize("algo", ["dppo", "d4pg"])
def test_unrolled_state_matches_rollout_and_resets_between_episodes(algo):
    agent = make_recurrent_agent(algo, sequence_length=8, normalize_observations=False)
    predictor, rng, rows = agent._state.predictor, np.random.default_rng(0), []
    first, carry = np.isin(np.arange(14), [0, 5, 6]), None
    for begins in first:
        obs = {"observation": rng.standard_normal((1, 2), np.float32)}
        obs = predictor.inference.attach_carry(obs, carry, begins)
        action, carry, _ = predictor.step(obs, rng)
        rows.append((obs, action, carry))
    obs, action, after = jax.tree.map(lambda *each: np.concatenate(each), *rows)
    obs[PREVIOUS] = encode_previous_actions(action, ~first)
    # Only the carries that begin a sequence or an episode may be read.
    obs[CARRY][~first & (np.arange(14) != 8)] = 9
    recalled = jax.jit(lambda model, obs: model.unroll_recurrent_state(obs, None))(
        predictor.model, obs
    )
    states = np.hstack([recalled[f"recalled {slot}"][:, 2:10] for slot in (0, 1)])
    np.testing.assert_allclose(states, after[:, np.r_[2:10, 16:24]], atol=1e-6)


def test_gru_matches_equinox_gru_cell():
    memory = make_recurrent_agent("dppo")._state.predictor.model.critic.torso.memory
    seen, carry = (
        np.float32([0.3, -1]),
        np.float32([1, 1, *np.linspace(-1, 1, 8), 0.3, -1, 0, 0, 0, 0]),
    )

    def reorder_gates(array):  # Equinox has the reset gate first
        keep, reset, new = np.split(np.asarray(array), 3)
        return np.concatenate([reset, keep, new])

    gru_weights = memory.from_input.weight, memory.from_state.weight, memory.from_input.bias
    cell = eqx.tree_at(
        lambda cell: (cell.weight_ih, cell.weight_hh, cell.bias, cell.bias_n),
        eqx.nn.GRUCell(8, 8, key=jax.random.key(0)),
        (*map(reorder_gates, gru_weights), np.zeros(8, np.float32)),
    )
    read = memory.reader(jax.numpy.float32([0.3, -1, *[0] * 8, 1]))  # unchanged, after action 1
    actual = memory(jax.numpy.asarray(seen), jax.numpy.asarray(carry))
    np.testing.assert_allclose(actual[:8], cell(read, carry[2:10]), atol=1e-6)


def test_episode_start_resets_one_row_and_none_state_resets_all():
    agent, (start, later, *_) = make_recurrent_agent("qrdqn"), make_episode_observations([-1, 1])
    _, state = agent.predict(start, deterministic=True)
    _, continued = agent.predict(later, state, deterministic=True)
    _, fresh = agent.predict(later, deterministic=True)
    _, mixed = agent.predict(later, state, np.array([True, False]), deterministic=True)
    assert not np.allclose(continued, fresh)
    np.testing.assert_array_equal(mixed, [fresh[0], continued[1]])
    for row_state in (state[1], state[1:], state[1].tolist()):
        single_state = agent.predict(later[1], row_state, deterministic=True)[1]
        np.testing.assert_allclose(single_state, continued[1:], atol=1e-6)


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"state": np.zeros((3, 16))}, r"shape \(2, 16\).*has shape \(3, 16\)"),
        ({"state": np.zeros(16)}, r"a row for each observation"),
        ({"state": np.zeros((2, 9))}, r"has shape \(2, 9\)"),
        ({"state": np.full((2, 16), np.nan)}, "finite"),
        ({"state": "none"}, "is 'none'"),
        ({"episode_start": [True] * 3}, "each of the 2 observations"),
        ({"episode_start": "yes"}, "true or false"),
    ],
)
def test_invalid_recurrent_state_is_rejected(kwargs, message):
    agent = make_recurrent_agent("qrdqn")
    for call in (agent.predict, agent.return_distribution):
        with pytest.raises(ogive.OgiveError, match=message):
            call(np.zeros((2, 2)), **kwargs)


@pytest.mark.slow
def test_forecast_conditions_on_history_under_budget():
    agent = make_recurrent_agent("qrdqn", risk="cvar:0.5", risk_scope="episode", forecast_share=0.3)
    agent.learn(8000)
    env = agent.wrap(Recall())
    for seed in range(4):
        (observation, _), state = env.reset(seed=seed), None
        for _ in range(WAIT):
            action, state = agent.predict(observation, state, deterministic=True)
            observation, *_ = env.step(action)
        z = agent.return_distribution(observation, state=state)
        _, reward, *_ = env.step(agent.predict(observation, state, deterministic=True)[0])
        assert (z.source, z.mean()) == ("forecast", pytest.approx(reward, abs=0.1))


def make_flatten_encoder(space, key):
    return eqx.nn.Lambda(lambda observation: observation["image"].ravel())


@pytest.mark.parametrize(
    ("algo", "steps", "settings"),
    [
        ("trpo", 12_000, {"encoder": make_flatten_encoder}),
        ("iqn", 6000, {"num_actors": 1, "train_freq": 4, "learning_starts": 512}),
    ],
)
@pytest.mark.slow
def test_memory_works_with_images_masks_encoder_and_actors(algo, steps, settings):
    with make_small_agent(algo, ImageRecall, **MEMORY | settings) as agent:
        assert ogive.evaluate(agent.learn(steps), ImageRecall, episodes=20).returns.min() == 1
