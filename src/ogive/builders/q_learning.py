"""DQN, C51, Rainbow, QR-DQN, IQN and FQF."""

from ogive.actors.exploration import EpsilonGreedy
from ogive.algorithms.dqn import Dqn
from ogive.builders.off_policy import OffPolicyBuilder
from ogive.config.families import QLearningSettings
from ogive.core.errors import OgiveError
from ogive.core.spec import EnvironmentSpec
from ogive.networks.models import QNetwork

MAX_COMBINATIONS = 4096


class QLearningBuilder(OffPolicyBuilder[QLearningSettings]):
    learner_class: type[Dqn] = Dqn
    model_class = QNetwork
    exploration_class = EpsilonGreedy

    def __init__(self, settings: QLearningSettings, env_spec: EnvironmentSpec) -> None:
        super().__init__(settings, env_spec)
        discrete_actions = env_spec.actions.discrete_actions
        if (
            discrete_actions
            and discrete_actions.shape
            and discrete_actions.counts.prod(dtype=float) > MAX_COMBINATIONS
        ):
            raise OgiveError(
                f"{settings.algo} evaluates every joint action, and {env_spec.action_space} "
                f"is past the limit of {MAX_COMBINATIONS:,}. Use dppo, which has no such limit."
            )
        if settings.min_visits and not env_spec.observations.is_one_category:
            raise OgiveError(
                "min_visits counts the visits to each state, so the observation must be one "
                f"category, and it is {env_spec.observations.space}. Leave min_visits at 0."
            )

    def build_learner(self) -> Dqn:
        return self.settings.build_options(
            self.learner_class, td=self._make_td_update(self._make_optimizer())
        )
