"""Seeded off-policy evaluation problems, each with the true mean and CVaR of its target policy.

`Tabular` and `LinearGaussian` are solved exactly. The others are nonlinear, and their true values
come from 400,000 simulated episodes, whose mean errs by 0.16% of a standard deviation.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces
from scipy.stats import binom, norm

from ogive.core.spec import EnvironmentSpec
from ogive.datasets.logs import Logs
from ogive.distributions.distribution import Distribution

ALPHA = 0.1


@dataclass
class Problem:
    """States and actions are batches, and `exploration` is how far the logs are from the target."""

    seed: int
    episodes: int
    horizon: int
    termination_probability: float
    censoring_probability: float
    logs_final_states: bool
    loss_probability: float
    exploration: float
    noise_features: int
    target: str
    """`logging` is the logging policy given as None, and `logging function` as a function."""

    is_exact = False

    def observe(self, state: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return np.hstack([state, rng.standard_normal((len(state), self.noise_features))])

    def act(self, observation: np.ndarray, rng: np.random.Generator, explores: bool) -> np.ndarray:
        action = self.select_action(observation)
        if not explores:
            return action
        if isinstance(self.action_space, spaces.Box):
            return action + self.exploration * rng.standard_normal(action.shape)
        random_action = rng.integers(self.action_space.n, size=len(action))
        return np.where(rng.random(len(action)) < self.exploration, random_action, action)

    def make_policy(self) -> Any:
        rng, explores = np.random.default_rng([self.seed, 3]), self.target != "other"
        if self.target == "logging":
            return None
        return lambda observation: self.act(np.asarray(observation)[None], rng, explores)[0]

    def make_logs(self) -> Logs:
        rng, episode, steps = np.random.default_rng([self.seed, 1]), np.arange(self.episodes), []
        state, truncated = self.reset(self.episodes, rng), np.zeros(self.episodes, bool)
        observation = self.observe(state, rng)
        finals = observation.copy()
        for time in range(self.horizon):
            action = self.act(observation, rng, explores=True)
            state, reward = self.step(state, action, rng)
            steps.append((episode, observation, action, reward))
            finals[episode] = observation = self.observe(state, rng)
            survives = rng.random(len(episode)) >= self.termination_probability
            is_cut = (rng.random(len(episode)) < self.censoring_probability) | (
                time == self.horizon - 1
            )
            truncated[episode] = survives & is_cut
            episode, state, observation = (
                x[survives & ~is_cut] for x in (episode, state, observation)
            )
        episode, observation, action, reward = map(np.concatenate, zip(*steps, strict=True))
        order = np.argsort(episode, kind="stable")
        space = spaces.Box(-np.inf, np.inf, observation.shape[1:])
        if observation.ndim == 1:
            space = spaces.Discrete(self.state_count)
        spec = EnvironmentSpec(space, self.action_space)
        obs, finals = (
            spec.observations.read_batch(x.astype(space.dtype))[0]
            for x in (observation[order], finals)
        )
        action = action[order].astype(self.action_space.dtype)
        finals = finals if self.logs_final_states else None
        return Logs(spec, obs, action, reward[order], np.bincount(episode), truncated, finals)

    def solve(self) -> tuple[float, float, float]:
        """Return the mean, the CVaR and the standard deviation of the target policy's return."""
        z = self.compute_distribution()
        return z.mean(), z.cvar(ALPHA), z.std()

    def compute_distribution(self) -> Distribution:
        rng, returns = np.random.default_rng([self.seed, 2]), np.zeros(400_000)
        state, episode = self.reset(len(returns), rng), np.arange(len(returns))
        for _ in range(self.horizon):
            state, reward = self.step(state, self.act(state, rng, self.target != "other"), rng)
            returns[episode] += reward
            survives = rng.random(len(episode)) >= self.termination_probability
            state, episode = state[survives], episode[survives]
        return Distribution(returns)


class Tabular(Problem):
    """A random MDP with integer rewards, in which some state-action pairs risk a loss of 100.

    It is observed as a category or, with noise features, as a real number whose floor is the state.
    """

    is_exact, LOSS = True, 100

    def initialize(self, rng: np.random.Generator) -> None:
        self.state_count, action_count = rng.integers(4, 13), rng.integers(2, 5)
        shape, self.action_space = (self.state_count, action_count), spaces.Discrete(action_count)
        self._transitions = rng.dirichlet(np.full(self.state_count, 0.3), shape)
        self._rewards = rng.integers(0, 5, (*shape, self.state_count)) + rng.integers(
            0, 4, (*shape, 1)
        )
        self._risks = 2 * self.loss_probability * (rng.random(shape) < 0.5)
        self._policy = rng.integers(action_count, size=self.state_count)

    def reset(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.integers(self.state_count, size=count)

    def observe(self, state: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        if not self.noise_features:
            return state
        return super().observe(state[:, None] + 0.9 * rng.random((len(state), 1)), rng)

    def select_action(self, observation: np.ndarray) -> np.ndarray:
        return self._policy[observation[:, 0].astype(int) if self.noise_features else observation]

    def step(self, state: Any, action: Any, rng: np.random.Generator) -> tuple[Any, Any]:
        cumulative = self._transitions[state, action].cumsum(axis=1)[:, :-1]
        after = np.sum(cumulative < rng.random((len(state), 1)), axis=1)
        loses = rng.random(len(state)) < self._risks[state, action]
        return after, 1.0 * self._rewards[state, action, after] - self.LOSS * loses

    def compute_distribution(self) -> Distribution:
        """Dynamic programming on the characteristic function of the return."""
        size, action_count = 2**13, self.action_space.n
        epsilon = self.exploration * (self.target != "other")
        policy = (1 - epsilon) * np.eye(action_count)[self._policy] + epsilon / action_count
        phase = np.exp(-2j * np.pi * np.arange(size // 2 + 1) / size)[:, None, None, None]
        loss = 1 + self._risks[None, ..., None] * (phase**-self.LOSS - 1)
        kernel = np.einsum(
            "sa,sat,fsat->fst", policy, self._transitions, phase ** self._rewards[None] * loss
        )
        transform, stop = np.ones(kernel.shape[:2]), self.termination_probability
        for _ in range(self.horizon):
            transform = np.einsum("fst,ft->fs", kernel, stop + (1 - stop) * transform)
        probabilities = np.fft.irfft(transform.mean(axis=1)).clip(0)
        return Distribution(np.fft.fftfreq(size, 1 / size), probabilities)


class LinearGaussian(Problem):
    """Linear dynamics, rewards and policies with continuous actions, and a rare loss of 30."""

    is_exact, LOSS, NOISE = True, 30, 0.5

    def initialize(self, rng: np.random.Generator) -> None:
        size, action_size = rng.integers(1, 5), rng.integers(1, 3)
        self.action_space = spaces.Box(-np.inf, np.inf, (action_size,))
        self._dynamics = 0.7 * np.linalg.qr(rng.standard_normal((size, size)))[0]
        self._control = 0.3 * rng.standard_normal((action_size, size))
        self._gain = -0.3 * self._control.T
        self._offset = 0.5 * rng.standard_normal(action_size)
        self._state_reward = rng.standard_normal(size)
        self._action_reward = rng.standard_normal(action_size)
        self._logging_shift = 0.5 * self.exploration * rng.choice([-1, 1], action_size)

    def reset(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.standard_normal((count, len(self._dynamics)))

    def select_action(self, observation: np.ndarray) -> np.ndarray:
        return observation[:, : len(self._gain)] @ self._gain + self._offset

    def act(self, observation: np.ndarray, rng: np.random.Generator, explores: bool) -> np.ndarray:
        return super().act(observation, rng, explores) + explores * self._logging_shift

    def step(self, state: Any, action: Any, rng: np.random.Generator) -> tuple[Any, Any]:
        reward = state @ self._state_reward + action @ self._action_reward
        reward -= self.LOSS * (rng.random(len(state)) < self.loss_probability)
        noise = self.NOISE * rng.standard_normal(state.shape)
        return state @ self._dynamics + action @ self._control + noise, reward

    def compute_distribution(self) -> Distribution:
        """A mixture of normal distributions, over the length and the number of losses."""
        explores, stop = self.target != "other", self.termination_probability
        offset = self._offset + explores * self._logging_shift
        closed_loop = self._dynamics + self._gain @ self._control
        slope, mean, variance, components = 0 * self._state_reward, 0.0, 0.0, []
        for length in range(1, self.horizon + 1):
            action_slope = self._action_reward + self._control @ slope
            mean += offset @ action_slope
            variance += self.NOISE**2 * slope @ slope
            variance += (explores * self.exploration) ** 2 * action_slope @ action_slope
            slope = self._state_reward + self._gain @ self._action_reward + closed_loop @ slope
            weight = (1 - stop) ** (length - 1) * (stop if length < self.horizon else 1)
            components += [
                (mean - self.LOSS * count, (variance + slope @ slope) ** 0.5, weight * probability)
                for count, probability in enumerate(
                    binom.pmf(np.arange(length + 1), length, self.loss_probability)
                )
                if weight * probability > 1e-10
            ]
        means, stds, weights = np.array(components).T[..., None]
        edges = norm.pdf(norm.ppf(np.linspace(0, 1, 2001)))
        values = means - stds * 2000 * np.diff(edges)[None]
        return Distribution(values.ravel(), np.broadcast_to(weights, values.shape).ravel())


class Inventory(Problem):
    """Lost sales with an autocorrelated demand level, and a base-stock policy."""

    action_space = spaces.Discrete(4)

    def initialize(self, rng: np.random.Generator) -> None:
        self._base_stock = rng.uniform(7, 11)

    def reset(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return np.column_stack([rng.uniform(0, 8, count), rng.standard_normal(count)])

    def select_action(self, observation: np.ndarray) -> np.ndarray:
        shortfall = self._base_stock + observation[:, 1] - observation[:, 0]
        return np.rint(shortfall / 3).clip(0, 3).astype(int)

    def step(self, state: Any, action: Any, rng: np.random.Generator) -> tuple[Any, Any]:
        (stock, level), count = state.T, len(state)
        stock, demand = np.minimum(stock + 3 * action, 15), rng.exponential(4 * np.exp(0.3 * level))
        sales = np.minimum(stock, demand)
        reward = 3 * sales - 3 * action - 0.3 * (stock - sales) - (demand - sales)
        reward -= 100 * (rng.random(count) < self.loss_probability * stock / 8)
        level = 0.8 * level + 0.6 * rng.standard_normal(count)
        return np.column_stack([stock - sales, level]), reward


class Pendulum(Problem):
    """A damped pendulum with a quadratic cost, whose noise grows with the continuous action."""

    action_space = spaces.Box(-np.inf, np.inf, (1,))

    def initialize(self, rng: np.random.Generator) -> None:
        self._gain = -rng.uniform(0.3, 1, (2, 1))

    def reset(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.uniform(-1.5, 1.5, (count, 2))

    def select_action(self, observation: np.ndarray) -> np.ndarray:
        return np.tanh(observation[:, :2] @ self._gain)

    def step(self, state: Any, action: Any, rng: np.random.Generator) -> tuple[Any, Any]:
        (angle, velocity), torque, count = state.T, action[:, 0], len(state)
        reward = -(angle**2 + 0.3 * velocity**2 + 0.3 * torque**2)
        reward -= 30 * (rng.random(count) < self.loss_probability * np.abs(angle))
        noise = (0.2 + 0.2 * np.abs(torque)) * rng.standard_normal(count)
        velocity = 0.8 * velocity + 0.3 * (torque - np.sin(angle)) + noise
        return np.column_stack([angle + 0.3 * velocity, velocity]), reward


FAMILIES = (Tabular, LinearGaussian, Tabular, Inventory, Tabular, LinearGaussian, Pendulum)
TARGETS = ("other", "logging", "other", "logging function", "other")


def make_problem(seed: int) -> Problem:
    rng = np.random.default_rng([seed, 0])
    horizon, termination = [(1, 0), (5, 0), (10, 0), (30, 0), (20, 0.1), (60, 0.2)][rng.integers(6)]
    problem = FAMILIES[seed % len(FAMILIES)](
        seed,
        episodes=rng.choice([100, 500, 5000, 5000]),
        horizon=horizon,
        termination_probability=termination,
        censoring_probability=rng.choice([0, min(1 / horizon, 0.1) + termination / 4]),
        logs_final_states=rng.random() < 0.5,
        loss_probability=rng.choice([0, 0, 0.002, 0.01, 0.05]),
        exploration=rng.choice([0.2, 0.5, 1.0]),
        noise_features=rng.choice([0, 2, 8]),
        target=TARGETS[seed % len(TARGETS)],
    )
    problem.initialize(rng)
    return problem
