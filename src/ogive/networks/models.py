"""Each algorithm's model: the networks needed to act and to predict returns."""

import dataclasses
from abc import abstractmethod
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped

from ogive.config.risk import Risk
from ogive.core.actions import UNBOUNDED_THRESHOLD, ContinuousActions
from ogive.core.observations import CARRY, MASK
from ogive.core.spec import EnvironmentSpec
from ogive.core.trajectory import Trajectory
from ogive.distributions.atoms import Atoms
from ogive.distributions.imitation import compute_matching_loss
from ogive.distributions.scale import ReturnScale
from ogive.networks.action_distributions import Categorical
from ogive.networks.actors import ActionNetwork, StochasticPolicy
from ogive.networks.critic import Critic
from ogive.networks.forecast import PolicyForecast
from ogive.networks.inputs import Obs, ObservationNormalizer
from ogive.networks.joint_actions import JointActions
from ogive.networks.layers import Rng
from ogive.networks.memory import pack_carry
from ogive.networks.modules import replace_fields
from ogive.networks.options import NetworkOptions
from ogive.networks.policy import Carry, Policy, PolicyStep
from ogive.networks.risk_objective import RiskObjective
from ogive.networks.torso import Torso
from ogive.networks.visits import VisitCounts

CLONE_LOGIT_SCALE = 10.0


class Model(Policy):
    """A policy with a critic. A recurrent critic reads the carry from the observation."""

    inputs: ObservationNormalizer
    critic: Critic
    objective: RiskObjective
    forecast: PolicyForecast | None

    values_actions: ClassVar[bool] = True
    """Whether the critic depends on the action. If not, it evaluates the stochastic policy."""
    compares_actions: ClassVar[bool] = False
    """Whether the policy selects actions by the critic's value of each."""
    policy_field: ClassVar[str] = "actor"
    """The field of the network that selects actions."""

    def __init__(self, env_spec: EnvironmentSpec, options: NetworkOptions, rng: Rng) -> None:
        self.inputs = ObservationNormalizer(env_spec.leaves, options.normalize_observations)
        ordered = options.head == "categorical"
        self.objective = RiskObjective(options.measure, options.exponential_tail, ordered)
        self.forecast = None

    def init_carry(self) -> Float[np.ndarray, "size"] | None:
        memories = [torso.memory for torso in self.recurrent_torsos if torso.memory]
        if not memories:
            return None
        return np.zeros(1 + memories[0].action_size + sum(x.size for x in memories), np.float32)

    def step(self, carry: Carry, obs: Obs, noise: Float[Array, "..."]) -> PolicyStep:
        if carry is None:
            return PolicyStep(self.act(obs, noise))
        obs = obs | {CARRY: carry}
        action, inputs = self.act(obs, noise), self.inputs(obs)
        states = [torso.compute_next_state(inputs) for torso in self.recurrent_torsos]
        return PolicyStep(action, pack_carry(action, states))

    @abstractmethod
    def act(self, obs: Obs, noise: Float[Array, "..."]) -> Shaped[Array, "..."]: ...

    @property
    def torsos(self) -> tuple[Torso, ...]:
        """The torsos, ordered by `slot`."""
        return (self.critic.torso,)

    @property
    def recurrent_torsos(self) -> tuple[Torso, ...]:
        return self.torsos if self.critic and self.critic.torso.memory else ()

    def unroll_recurrent_state(self, obs: Obs, history: Obs | None) -> Obs:
        """Apply `Torso.unroll_recurrent_state` of each recurrent torso to `obs`."""
        for torso in self.recurrent_torsos:
            obs = torso.unroll_recurrent_state(self.inputs, obs, history)
        return obs

    def compute_action_scores(self, obs: Obs) -> Float[Array, "..."]:
        """Return a score for each discrete action. The greedy action has the highest."""
        raise NotImplementedError

    @abstractmethod
    def predict_returns(self, obs: Obs, action: Shaped[Array, "..."] | None) -> Atoms:
        """Predict the return distribution for `action`, or for the policy's action if None."""

    @property
    def policy_torso(self) -> Torso:
        return getattr(self, self.policy_field).torso

    def make_clone(self) -> Self:
        """Return the model from which behavior cloning starts."""
        return self.prune_for_acting()

    @abstractmethod
    def compute_cloning_loss(self, obs: Obs, label: Shaped[Array, "..."]) -> Float[Array, ""]:
        """Return a loss that is lowest when `label` is the deterministic action at `obs`."""

    def replace_policy(self, clone: Any) -> Self:
        """Return the model with the policy of `clone`, and its observation statistics."""
        return replace_fields(self, actor=clone.actor, inputs=clone.inputs)

    def compute_features(self, obs: Obs) -> Float[Array, "features"]:
        """Return the critic's features of `obs`, which are the input of its head."""
        return self.critic.compute_features(self.inputs(obs))

    def update_statistics(self, trajectory: Trajectory) -> Self:
        """Return the model with any visit counts updated from `trajectory`."""
        return self

    def replace_objective(self, **changes: Any) -> Self:
        """Apply `changes` to the objective. This changes the policy, so drop the forecast."""
        changed = dataclasses.replace(self.objective, **changes)
        return replace_fields(self, objective=changed, forecast=None)

    def prune_for_acting(self) -> Self:
        """Keep only the weights that `step` reads. A recurrent critic must update its carry too."""
        needed = self.compares_actions or self.recurrent_torsos
        return replace_fields(self, critic=self.critic if needed else None, forecast=None)


class StochasticActorCritic(Model):
    """A stochastic policy and a state-value critic."""

    actor: StochasticPolicy
    action_bounds: Float[Array, "2 n"] | None
    """The bounds at which the environment clips Gaussian samples, in the policy's units."""
    values_actions: ClassVar[bool] = False

    def __init__(self, env_spec: EnvironmentSpec, options: NetworkOptions, rng: Rng) -> None:
        super().__init__(env_spec, options, rng)
        self.action_bounds = _get_action_bounds(env_spec.actions.continuous_actions)
        self.actor = StochasticPolicy(env_spec, options, rng)
        self.critic = Critic(Torso(env_spec, options, rng), 1, options, rng)

    @property
    def torsos(self) -> tuple[Torso, ...]:
        return self.critic.torso, self.actor.network.torso

    def act(self, obs: Obs, noise: Float[Array, "..."]) -> Shaped[Array, "..."]:
        distribution = self.actor(self.inputs(obs), obs.get(MASK))
        sample = distribution.sample(noise)
        if self.action_bounds is None:
            return sample
        return jnp.where(jnp.any(noise), sample, distribution.get_greedy_action(self.action_bounds))

    def sample_noise(self, rng: Rng, shape: tuple[int, ...]) -> Float[np.ndarray, "..."]:
        return self.actor.sample_noise(rng, shape)

    @property
    def policy_torso(self) -> Torso:
        return self.actor.network.torso

    def compute_cloning_loss(self, obs: Obs, label: Shaped[Array, "..."]) -> Float[Array, ""]:
        distribution = self.actor(self.inputs(obs), obs.get(MASK))
        return distribution.compute_cloning_loss(label, self.action_bounds)

    def compute_action_scores(self, obs: Obs) -> Float[Array, "..."]:
        distribution = self.actor(self.inputs(obs), obs.get(MASK))
        return jnp.exp(getattr(distribution, "choices", distribution).log_probs)

    def predict_returns(self, obs: Obs, action: Shaped[Array, "..."] | None) -> Atoms:
        return self.critic(self.inputs(obs)).select_row(0)


def _get_action_bounds(continuous: ContinuousActions | None) -> Float[Array, "2 n"] | None:
    if continuous is None:
        return None
    bounds = continuous.bounds.clip(-UNBOUNDED_THRESHOLD, UNBOUNDED_THRESHOLD).reshape(
        2, *continuous.space.shape
    )
    return jax.device_put(continuous.from_env(bounds))


def sample_epsilon_greedy_noise(
    epsilon: float, rng: Rng, shape: tuple[int, ...]
) -> Float[np.ndarray, "..."]:
    """Sample ε-greedy noise: random scores with probability `epsilon`, else zeros (greedy)."""
    is_exploring = rng.random((*shape[:-1], 1)) < epsilon
    return (1 + rng.random(shape, np.float32)) * is_exploring


def _compute_rank_keys(
    noise: Float[Array, "... actions"], scores: Float[Array, "... actions"], power: float
) -> Float[Array, "... actions"]:
    """Return random keys whose argmax is the k-th best action with probability ∝ 1 / k^power.

    These are the weighted sampling keys of Efraimidis and Spirakis (2006).
    """
    ranks = 1.0 + jnp.sum(scores[..., None, :] > scores[..., None], axis=-1)
    return ranks**power * jnp.log(jnp.maximum(noise - 1, 1e-9))


class QNetwork(Model):
    """A critic with a return distribution for each action, or for each joint action."""

    actions: JointActions
    visits: VisitCounts | None
    epsilon: float = eqx.field(static=True)
    rank_power: float = eqx.field(static=True)
    compares_actions: ClassVar[bool] = True
    policy_field: ClassVar[str] = "critic"

    def __init__(self, env_spec: EnvironmentSpec, options: NetworkOptions, rng: Rng) -> None:
        self.epsilon, self.rank_power = options.eval_epsilon, options.exploration_rank_power
        discrete = env_spec.actions.discrete_actions
        assert discrete
        self.actions = JointActions(tuple(discrete.counts.ravel().tolist()), discrete.shape)
        options = dataclasses.replace(options, action_counts=self.actions.counts)
        super().__init__(env_spec, options, rng)
        self.critic = Critic(Torso(env_spec, options, rng), self.actions.size, options, rng)
        leaf, min_visits = env_spec.observations.leaves[0], options.min_visits
        self.visits = VisitCounts(leaf, self.actions.size, min_visits) if min_visits else None

    def update_statistics(self, trajectory: Trajectory) -> Self:
        if not self.visits:
            return self
        return replace_fields(self, visits=self.visits.update_counts(trajectory, self.actions))

    def act(self, obs: Obs, noise: Float[Array, "*choices actions"]) -> Int[Array, "*choices"]:
        """Select the greedy action, except in components where nonzero `noise` replaces scores."""
        scores = self.compute_scores(self.predict_all_returns(obs), obs)
        best = self.actions.compute_max_marginals(scores)
        keys = _compute_rank_keys(noise, best, self.rank_power) if self.rank_power else noise
        sampled = jnp.argmax(jnp.where(best == -jnp.inf, best, keys), axis=-1)
        return jnp.where(
            jnp.any(noise, axis=-1), sampled, self.actions.from_index(jnp.argmax(scores))
        )

    def sample_noise(self, rng: Rng, shape: tuple[int, ...]) -> Float[np.ndarray, "..."]:
        return sample_epsilon_greedy_noise(self.epsilon, rng, shape)

    def compute_action_scores(self, obs: Obs) -> Float[Array, "..."]:
        return self.actions.compute_max_marginals(
            self.compute_scores(self.predict_all_returns(obs), obs)
        )

    def predict_returns(self, obs: Obs, action: Shaped[Array, "..."] | None) -> Atoms:
        z = self.predict_all_returns(obs)
        return z.select_row(
            jnp.argmax(self.compute_scores(z, obs))
            if action is None
            else self.actions.to_index(action)
        )

    def compute_scores(self, action_returns: Atoms, obs: Obs) -> Float[Array, "actions"]:
        """Return the objective's value for each action, and -∞ for a masked action."""
        scores = jax.vmap(self.objective, (0, None))(action_returns, obs)
        return self.mask_scores(self.visits(scores, obs) if self.visits else scores, obs)

    def mask_scores(self, scores: Float[Array, "actions"], obs: Obs) -> Float[Array, "actions"]:
        if MASK not in obs:
            return scores
        return jnp.where(self.actions.compute_joint_mask(obs[MASK]), scores, -jnp.inf)

    def select_greedy_action(self, obs: Obs) -> Int[Array, ""]:
        """Return the index of the best joint action at `obs`."""
        return jnp.argmax(self.compute_scores(self.predict_all_returns(obs), obs))

    def make_clone(self) -> Self:
        """Return a model whose mean returns, from -1 to 1, serve only as logits."""
        ends = jnp.float32([-1, 1])
        scale = ReturnScale.make_empty().extend_range(ends)
        scale = scale.update_statistics(Atoms.from_samples(ends[None]), jnp.ones(1), 1)
        clone = replace_fields(self, critic=self.critic.rescale_outputs(scale))
        return clone.replace_objective(risk=Risk())

    def compute_cloning_loss(self, obs: Obs, label: Shaped[Array, "..."]) -> Float[Array, ""]:
        logits = CLONE_LOGIT_SCALE * self.predict_all_returns(obs).mean()
        is_legal = self.mask_scores(logits, obs) > -jnp.inf
        distribution = Categorical.from_masked_logits(logits, is_legal)
        return distribution.compute_cloning_loss(self.actions.to_index(label))

    def replace_policy(self, clone: Any) -> Self:
        """Return the model unchanged: the outputs of `clone` are not returns."""
        return self

    def predict_all_returns(self, obs: Obs) -> Atoms:
        return self.critic(self.inputs(obs))


class DeterministicActorCritic(Model):
    """A deterministic actor and a state-action critic."""

    actor: ActionNetwork
    noise_std: float = eqx.field(static=True)

    def __init__(self, env_spec: EnvironmentSpec, options: NetworkOptions, rng: Rng) -> None:
        self.noise_std = options.noise_std
        (size,) = env_spec.actions.output_shape
        super().__init__(env_spec, options, rng)
        self.actor = ActionNetwork(env_spec, options, rng)
        noiseless = dataclasses.replace(options, weight_noise=None)
        self.critic = Critic(Torso(env_spec, noiseless, rng, size), 1, noiseless, rng)

    @property
    def torsos(self) -> tuple[Torso, ...]:
        return self.critic.torso, self.actor.torso

    def act(self, obs: Obs, noise: Float[Array, "n"]) -> Float[Array, "n"]:
        return jnp.clip(jnp.tanh(self.actor(self.inputs(obs))) + noise, -1, 1)

    def sample_noise(self, rng: Rng, shape: tuple[int, ...]) -> Float[np.ndarray, "..."]:
        return self.noise_std * rng.standard_normal(shape, np.float32)

    def select_greedy_action(self, obs: Obs) -> Float[Array, "n"]:
        return jnp.tanh(self.actor(self.inputs(obs)))

    def compute_cloning_loss(self, obs: Obs, label: Shaped[Array, "..."]) -> Float[Array, ""]:
        output = self.actor(self.inputs(obs))
        return compute_matching_loss(output, jnp.tanh(output), label)

    def predict_returns(self, obs: Obs, action: Shaped[Array, "..."] | None) -> Atoms:
        inputs = self.inputs(obs)
        action = jnp.tanh(self.actor(inputs)) if action is None else action
        return self.critic(inputs, action).select_row(0)

    def compute_features(self, obs: Obs) -> Float[Array, "features"]:
        inputs = self.inputs(obs)
        return self.critic.compute_features(inputs, jnp.tanh(self.actor(inputs)))
