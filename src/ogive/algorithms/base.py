"""The interface that every algorithm implements, and the state that it updates."""

from abc import abstractmethod
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
from jaxtyping import Array, Float, PRNGKeyArray

from ogive.algorithms.optimizers import OptState
from ogive.algorithms.trace_shrinkage import TraceShrinkage
from ogive.distributions.scale import Moments, ReturnScale
from ogive.networks.heads.base import Metrics
from ogive.networks.modules import replace_fields

CRITIC = "critic"
"""The name of the critic whose distribution users read."""


class CriticState(NamedTuple):
    """A critic's network, optimizer state, return statistics and target network."""

    network: Any
    opt_state: OptState
    scale: ReturnScale
    """The running statistics of its targets."""
    target: Any = None
    """The target network, in an off-policy algorithm."""


class LearnerState(NamedTuple):
    """Everything that an algorithm learns, as one pytree."""

    policy: Any
    """The model without its critics: observation statistics, the objective and any actor."""
    critics: dict[str, CriticState]
    """Keyed by the name of the model's field that holds the network."""
    policy_opt_state: OptState = None
    target_policy: Any = None
    """The target network of `policy`, in an off-policy algorithm."""
    advantages: Moments | None = None
    """The running moments of the advantages, in an on-policy algorithm."""
    shrinkage: TraceShrinkage | None = None
    """The statistics that choose λ, in an on-policy algorithm."""
    anchor: Any = None
    """A frozen model that the policy is kept close to: the clone of a baseline."""

    @property
    def model(self) -> Any:
        """The policy with its critics."""
        networks = {name: critic.network for name, critic in self.critics.items()}
        return replace_fields(self.policy, **networks)

    @property
    def target_model(self) -> Any:
        """The target networks, with the current observation statistics."""
        targets = {name: critic.target for name, critic in self.critics.items()}
        return replace_fields(self.target_policy, inputs=self.policy.inputs, **targets)

    def replace_model(self, model: Any) -> "LearnerState":
        """Return the state with the online networks of `model`, or without any if it is None."""
        critics = {
            name: critic._replace(network=model and getattr(model, name))
            for name, critic in self.critics.items()
        }
        policy = model and replace_fields(model, **dict.fromkeys(critics))
        return self._replace(policy=policy, critics=critics)


class Schedule(NamedTuple):
    """The values that change between updates."""

    lr_scale: Float[Any, ""]
    """The factor on every learning rate."""
    returns_seen: Float[Any, "2"]
    """The lowest and the highest return so far."""
    polyak: Float[Any, ""] | None = None
    """The fraction by which a target network moves to the online one."""
    episode_length: Float[Any, ""] | None = None
    """The mean length of recent episodes."""
    progress: Float[Any, ""] | None = None
    """From 0 at the start of learning to 1 at its end."""
    anchor_weight: Float[Any, ""] | None = None
    """With an anchor, the weight w of the distance from it. The policy's own loss has 1 - w."""


class Update(NamedTuple):
    state: LearnerState
    errors: Float[Array, "updates batch"] | None
    """Each sample's TD error, where replay is prioritized."""
    metrics: Metrics


class CriticUpdate(NamedTuple):
    critics: dict[str, CriticState]
    """The critics that were updated."""
    errors: Float[Array, "updates batch"] | None
    metrics: Metrics

    def apply_to(self, state: LearnerState) -> LearnerState:
        """Return `state` with these critics."""
        return state._replace(critics=state.critics | self.critics)


class Learner(eqx.Module):
    """An algorithm. Its fields are its hyperparameters, and its methods are pure functions.

    Fields are traced unless they are static, so another learning rate or γ compiles nothing.
    `update_critic` and `update_policy` read the same state, so a driver may run them concurrently.
    """

    has_actor: ClassVar[bool] = True
    """Whether `update_policy` takes gradient steps, and so benefits from its own thread."""

    @abstractmethod
    def init(self, model: Any) -> LearnerState:
        """Return the state before any update, with the networks of `model`."""

    def update(
        self, state: LearnerState, batch: Any, schedule: Schedule, key: PRNGKeyArray
    ) -> Update:
        """Learn from `batch`: one rollout, or several minibatches from replay."""
        state, samples, metrics = self.prepare_samples(
            state, batch, schedule, jax.random.fold_in(key, 1)
        )
        critic = self.update_critic(state, samples, schedule, key)
        state, policy_metrics = self.update_policy(state, samples, schedule, key)
        metrics = metrics | critic.metrics | policy_metrics
        return Update(critic.apply_to(state), critic.errors, metrics)

    def prepare_samples(
        self, state: LearnerState, batch: Any, schedule: Schedule, key: PRNGKeyArray
    ) -> tuple[LearnerState, Any, Metrics]:
        """Compute from `batch` the samples that both updates need. By default, `batch` itself."""
        return state, batch, {}

    @abstractmethod
    def update_critic(
        self, state: LearnerState, samples: Any, schedule: Schedule, key: PRNGKeyArray
    ) -> CriticUpdate:
        """Fit the critic that the policy learns from to `samples`."""

    @abstractmethod
    def update_policy(
        self, state: LearnerState, samples: Any, schedule: Schedule, key: PRNGKeyArray
    ) -> tuple[LearnerState, Metrics]:
        """Return `state` with everything updated that `update_critic` leaves, and metrics."""
