"""The baseline as DAgger's teacher (Ross et al. 2011): it labels each state that is visited."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Bool, Shaped

from ogive.actors.exploration import Exploration, ExploringPolicy, TrainingProgress
from ogive.core.errors import OgiveError
from ogive.core.observations import MASK, BadValueError, Observations
from ogive.core.spec import EnvironmentSpec
from ogive.environments.base import Envs, Step
from ogive.environments.wrappers import extend_observation, extend_space
from ogive.evaluation.callable_policy import CallablePolicy
from ogive.evaluation.episodes import get_predictor
from ogive.evaluation.predictor import Predictor
from ogive.networks.inference import Inference
from ogive.networks.policy import PolicyStep

LABEL = "baseline_action"
"""Key of an extra: the baseline's action, in the agent's units."""
NOISE_PROBABILITY = 0.15
"""The fraction of steps that take a sample of the clone's policy, so that more states are seen."""
BOUND_TOLERANCE = 1e-4
"""In half-widths of the action bounds."""


class Teacher:
    """Asks `baseline` for its action in each of `envs`, and validates the answer.

    Args:
        baseline: Any policy that `compare` takes.
        envs: The environments, which append the time left if `has_time_left`.
        has_time_left: Whether the learner's `time_limit` is `horizon`.
    """

    def __init__(self, baseline: Any, envs: Envs, *, has_time_left: bool) -> None:
        self._envs, self._strips_time_left, self._agent = envs, has_time_left, None
        if predictor := get_predictor(baseline):
            needs_time_left = predictor.settings.time_limit == "horizon"
            if needs_time_left and not has_time_left:
                raise OgiveError("The baseline observes the time left. Set time_limit='horizon'.")
            self._strips_time_left &= not needs_time_left
            baseline = self._agent = _AgentBaseline(predictor)
        self._policy = self._agent or CallablePolicy(baseline, deterministic=True)

    def select_actions(
        self, obs: Observations, first: Bool[np.ndarray, "envs"]
    ) -> Shaped[np.ndarray, "envs ..."]:
        """Return the actions at the current `obs`, where `first` marks each episode's start."""
        env_spec, labels = self._envs.env_spec, []
        for row, observation in enumerate(self._envs.get_raw_observations()):
            if self._strips_time_left:
                is_nested = isinstance(observation, dict)
                observation = observation["observation"] if is_nested else observation[:-1]
            mask = obs[MASK][row] if MASK in obs else None
            choices = env_spec.actions.discrete_actions
            flat_mask = mask[choices.valid_action_mask] if choices and mask is not None else None
            try:
                action = self._policy(observation, row, bool(first[row]), flat_mask)
            except Exception as error:
                raise OgiveError(
                    f"The baseline raised {type(error).__name__}: {error}\n"
                    f"Its observation was {observation!r:.200}."
                ) from error
            labels.append(_encode_action(env_spec, action, mask))
        return np.array(labels)

    def observe_step(self, step: Step) -> None:
        if self._agent:
            self._agent.observe_step(step)


@dataclass
class DaggerExploration(Exploration):
    """Acts as the teacher or as the clone, and stores the teacher's action under `LABEL`."""

    teacher: Teacher
    follows_teacher: bool = True

    def wrap_policy(
        self, policy: Inference, length: int, progress: TrainingProgress
    ) -> ExploringPolicy:
        noise = self.sample_noise(policy.model, length, progress)
        is_noisy = self.rng.random(noise.shape[:2]) < NOISE_PROBABILITY
        noise[~is_noisy] = 0
        rows = zip(noise, is_noisy, strict=True)

        def select_action(obs: Observations, first: Bool[np.ndarray, "envs"]) -> PolicyStep:
            (noise, is_noisy), labels = next(rows), self.teacher.select_actions(obs, first)
            action, carry, _ = policy.step(obs, noise)
            if self.follows_teacher:
                action = np.where(is_noisy, action.T, labels.T).T
                if carry is not None:  # it holds the previous action, after a flag
                    carry = carry.copy()
                    carry[:, 1 : 1 + action[0].size] = action.reshape(len(action), -1)
            return PolicyStep(action, carry, {LABEL: labels})

        return select_action

    def observe_step(self, step: Step) -> None:
        self.teacher.observe_step(step)


class _AgentBaseline:
    """An Ogive agent as a baseline. It has its own recurrent state and budget in each row."""

    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor
        env_spec = predictor.env_spec
        self._space = extend_space(env_spec.observation_space, env_spec.augmentations, 0, 1)
        self._states: dict[int, Any] = {}
        self._values: dict[int, dict[str, Any]] = {}

    def __call__(self, observation: Any, row: int, first: bool, mask: Any) -> Any:
        if first:
            self._states[row] = None
            self._values[row] = {each.name: each.start for each in self._predictor.augmentations}
        if values := self._values[row]:
            observation = extend_observation(self._space, observation, **values)
        state = self._states[row]
        action, self._states[row] = self._predictor.predict(observation, mask, None, state)
        return action

    def observe_step(self, step: Step) -> None:
        for row, values in self._values.items():
            for each in self._predictor.augmentations:
                values[each.name] = each.compute_next_value(values[each.name], step.reward[row])


def _encode_action(
    env_spec: EnvironmentSpec, action: Any, mask: Bool[np.ndarray, "..."] | None
) -> Shaped[np.ndarray, "..."]:
    """Return `action` in the agent's units. Raise unless the space and `mask` allow it."""
    layout = env_spec.actions
    try:
        label = layout.from_env_single(action)
        if layout.continuous_actions:
            clipped = layout.from_env(layout.to_env(label[None]))[0]
            if not np.allclose(clipped, label, atol=BOUND_TOLERANCE):
                raise BadValueError(f"the action lies outside {env_spec.action_space}")
        if mask is not None:
            choices = mask.reshape(-1, mask.shape[-1])
            indices = label.ravel()[: len(choices)].astype(int)
            if not choices[np.arange(len(choices)), indices].all():
                raise BadValueError("the action mask forbids it")
    except BadValueError as error:
        raise OgiveError(f"The baseline answered {action!r:.60}, and {error}.") from None
    return label
