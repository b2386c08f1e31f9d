"""DDPG and D4PG."""

from ogive.actors.exploration import ActionNoise
from ogive.algorithms.actor import ActorUpdate
from ogive.algorithms.base import Learner
from ogive.algorithms.ddpg import Ddpg
from ogive.builders.off_policy import OffPolicyBuilder
from ogive.config.families import ContinuousControlSettings
from ogive.core.errors import OgiveError
from ogive.core.spec import EnvironmentSpec
from ogive.networks.models import DeterministicActorCritic


class ActorCriticBuilder(OffPolicyBuilder[ContinuousControlSettings]):
    model_class = DeterministicActorCritic
    exploration_class = ActionNoise

    def __init__(self, settings: ContinuousControlSettings, env_spec: EnvironmentSpec) -> None:
        super().__init__(settings, env_spec)
        if (
            continuous_actions := env_spec.actions.continuous_actions
        ) and not continuous_actions.bounded:
            raise OgiveError(
                f"{settings.algo} needs finite action bounds, and the space is "
                f"{env_spec.action_space}. Bound it, or use dppo, whose policy needs no bounds."
            )

    def build_learner(self) -> Learner:
        td = self._make_td_update(self._make_optimizer(self.settings.critic_learning_rate))
        return self.settings.build_options(Ddpg, td=td, actor=self._make_actor_update())

    def _make_actor_update(self) -> ActorUpdate:
        return self.settings.build_options(ActorUpdate, optimizer=self._make_optimizer())
