"""Q-learning: DQN, C51, QR-DQN, IQN and FQF, which differ only in their heads."""

from functools import partial
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ogive.algorithms.base import CRITIC, CriticUpdate, Learner, LearnerState, Schedule
from ogive.algorithms.critic import CriticBatch
from ogive.algorithms.td import (
    AuxiliaryLoss,
    TdUpdate,
    bootstrap_from_target,
    init_off_policy_state,
    select_anchor_actions,
    update_target_policy,
)
from ogive.core.trajectory import DEMONSTRATED, Batch
from ogive.distributions.atoms import Atoms, Scalar
from ogive.distributions.losses import compute_cql_loss, compute_margin_loss
from ogive.networks.heads.base import Metrics
from ogive.networks.inputs import Obs
from ogive.networks.weight_noise import compute_noise_metrics

ANCHOR_ACTION = "anchor_action"


class Dqn(Learner):
    td: TdUpdate
    demo_coef: Scalar
    demo_margin: Scalar
    demo_loss: str = eqx.field(static=True)
    double_q: bool = eqx.field(static=True)
    scale_returns: bool = eqx.field(static=True)

    has_actor: ClassVar[bool] = False

    def init(self, model: Any) -> LearnerState:
        return init_off_policy_state(model, {CRITIC: self.td.init(model.critic)})

    def update_critic(
        self, state: LearnerState, samples: Batch, schedule: Schedule, key: PRNGKeyArray
    ) -> CriticUpdate:
        next_returns = bootstrap_from_target(self.compute_bootstrap, state)
        losses: list[AuxiliaryLoss] = []
        if DEMONSTRATED in samples.extras:
            losses.append(partial(self.compute_imitation_loss, state.policy))
        if state.anchor is not None:
            labels = jax.vmap(partial(select_anchor_actions, state.anchor))(samples)
            samples = samples._replace(extras=samples.extras | {ANCHOR_ACTION: labels})
            losses.append(partial(self.compute_anchor_loss, state, schedule))
        update = self.td(state, CRITIC, samples, schedule, key, next_returns, losses)
        noise_metrics = compute_noise_metrics(update.critics[CRITIC].network)
        return update._replace(metrics=update.metrics | noise_metrics)

    def update_policy(
        self, state: LearnerState, samples: Batch, schedule: Schedule, key: PRNGKeyArray
    ) -> tuple[LearnerState, Metrics]:
        """Update only the target policy: a greedy policy has no weights of its own."""
        return update_target_policy(state, schedule), {}

    def compute_bootstrap(self, model: Any, target: Any, obs: Obs, key: PRNGKeyArray) -> Atoms:
        """Return the `target` network's distribution for the greedy action at `obs`."""
        predicted, action_returns = target.critic.compute_bootstrap(model.inputs(obs), None, key)
        selector = model.predict_all_returns(obs) if self.double_q else predicted
        return action_returns.select_row(jnp.argmax(model.compute_scores(selector, obs)))

    def compute_imitation_loss(
        self, model: Any, batch: CriticBatch, predicted: Atoms, return_scale: Scalar
    ) -> tuple[Float[Array, ""], Metrics]:
        """Return DQfD's margin loss or CQL's penalty, on the demonstrated samples of `batch`."""
        return_scale = return_scale if self.scale_returns else 1

        def compute_penalty(example: CriticBatch, action_returns: Atoms) -> Float[Array, ""]:
            assert example.choice is not None
            if self.demo_loss == "margin":
                scores = model.compute_scores(action_returns, example.obs) / return_scale
                penalty = compute_margin_loss(scores, example.choice, self.demo_margin)
            else:  # on a risk measure, CQL would distort the tails that later targets inherit
                means = model.mask_scores(action_returns.mean(), example.obs)
                penalty = compute_cql_loss(means / return_scale, example.choice)
            return jnp.where(example.extras[DEMONSTRATED], penalty, 0)

        penalty = jnp.mean(jax.vmap(compute_penalty)(batch, predicted))
        return self.demo_coef * penalty, {"demo_loss": penalty}

    def compute_anchor_loss(
        self,
        state: LearnerState,
        schedule: Schedule,
        batch: CriticBatch,
        predicted: Atoms,
        return_scale: Scalar,
    ) -> tuple[Float[Array, ""], Metrics]:
        """Return the margin loss by which the anchor's actions fail to lead, on `batch`."""
        return_scale = return_scale if self.scale_returns else 1
        scores = jax.vmap(state.policy.compute_scores)(predicted, batch.obs) / return_scale
        labels = batch.extras[ANCHOR_ACTION]
        penalties = jax.vmap(compute_margin_loss, (0, 0, None))(scores, labels, self.demo_margin)
        return schedule.anchor_weight * jnp.mean(penalties), {}
