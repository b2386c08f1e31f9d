"""SAC, TQC and XQC."""

import dataclasses

from ogive.actors.exploration import PolicyNoise
from ogive.algorithms.sac import Sac
from ogive.builders.actor_critic import ActorCriticBuilder
from ogive.networks.soft import SoftActorCritic
from ogive.normalization.observations import Normalizer
from ogive.normalization.sparse import SparseNormalizer


class SoftActorCriticBuilder(ActorCriticBuilder):
    model_class = SoftActorCritic
    exploration_class = PolicyNoise

    def build_learner(self) -> Sac:
        soft_optimizer = self._make_optimizer(self.settings.critic_learning_rate)
        optimizer = dataclasses.replace(soft_optimizer, weight_norm=False, optimizer="adam")
        td, soft_td = self._make_td_update(optimizer), self._make_td_update(soft_optimizer)
        return self.settings.build_options(
            Sac, td=td, soft_td=soft_td, actor=self._make_actor_update()
        )

    def _make_normalizer(self) -> Normalizer:
        return (
            SparseNormalizer() if dict(self.settings)["scale_sparse_observations"] else Normalizer()
        )
