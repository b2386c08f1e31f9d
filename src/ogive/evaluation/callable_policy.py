"""External policies, such as a heuristic or another library's agent."""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np

from ogive.core.actions import ActionLayout, RawActions
from ogive.core.errors import OgiveError
from ogive.core.observations import MASK, BadValueError, Observations
from ogive.core.spec import EnvironmentSpec
from ogive.environments.global_rngs import use_seeded_globals
from ogive.environments.options import EnvOptions
from ogive.environments.rollout import Indices, TimeStep, rollout
from ogive.environments.serial import SerialEnvs
from ogive.environments.source import EnvSource

MAX_EPISODE_STEPS = 100_000
INTEGER_TYPES = int, np.integer


class CallablePolicy:
    """A function of one observation, or an object with Stable-Baselines3's `predict`."""

    def __init__(self, policy: Any, deterministic: bool) -> None:
        self._has_predict = callable(getattr(policy, "predict", None))
        if isinstance(policy, type) or not (self._has_predict or callable(policy)):
            raise OgiveError(
                "A policy must be an ogive.Agent, an object with a predict method, or a function "
                f"from one observation to an action, not {policy!r:.60}."
            )
        self._call = policy.predict if self._has_predict else policy
        self._params = inspect.signature(self._call).parameters.keys() if self._has_predict else ()
        self._deterministic = deterministic
        self._states: dict[int, Any] = {}
        self.function = None if self._has_predict else policy
        self.takes_mask = "action_masks" in self._params

    def __call__(self, observation: Any, row: int, first: bool, mask: Any) -> Any:
        """Call the policy. `predict` gets the keywords that it accepts, and a state per `row`."""
        if not self._has_predict:
            return self._call(observation)
        kwargs = {
            "state": None if first else self._states[row],
            "episode_start": np.array([first]),
            "deterministic": self._deterministic,
            "action_masks": mask,
        }
        result = self._call(observation, **{k: v for k, v in kwargs.items() if k in self._params})
        if not (isinstance(result, tuple) and len(result) == 2):
            raise OgiveError(
                f"The policy's predict must return (action, state), as in Stable-Baselines3, and "
                f"it gave {result!r:.60}. Otherwise give a function that returns the action."
            )
        action, self._states[row] = result
        return action


@dataclass
class CallablePolicyRunner:
    """The policy gets raw observations, and its actions reach the environment unchanged.

    Episodes run sequentially, so a function may be stateful, unless there are `env_workers`.
    """

    policy: CallablePolicy
    source: EnvSource
    episodes: int
    seed: int
    options: EnvOptions
    env_spec: EnvironmentSpec = field(init=False)
    """Set when iteration starts."""

    def __iter__(self) -> Iterator[TimeStep]:
        options = replace(self.options, as_given=True, time_limit="truncation")
        envs = self.source.open_for_evaluation(self.episodes, self.seed, options)
        self.env_spec, convert = envs.env_spec, _make_converter(envs.env_spec.actions)

        def select_action(obs: Observations, _: Indices, times: Indices) -> tuple[np.ndarray]:
            discrete, actions = envs.env_spec.actions.discrete_actions, []
            for row, observation in enumerate(envs.get_raw_observations()):
                mask = None
                if discrete and MASK in obs:
                    mask = obs[MASK][row][discrete.valid_action_mask]
                actions.append(convert(self.policy(observation, row, not times[row], mask))[0])
            return (np.array(actions),)

        function, limit = self.policy.function, MAX_EPISODE_STEPS

        def select_one(observation: Any, is_first: bool) -> tuple[Any, Any]:
            if function is not None:
                return convert(function(observation))
            return convert(self.policy(observation, 0, is_first, None))

        # The policy's global RNGs are seeded, and separate from the simulator's.
        with closing(envs), use_seeded_globals((self.seed, 3)):
            obs = envs.reset(self.seed)
            needs_batches = options.copies_differ or self.policy.takes_mask
            if isinstance(envs, SerialEnvs) and not needs_batches:
                yield from envs.rollout_episodes(obs, select_one, limit)
            else:
                count = self.episodes
                yield from rollout(envs, obs, select_action, episode_count=count, max_length=limit)


def _make_converter(layout: ActionLayout) -> Callable[[Any], tuple[Any, Any]]:
    """Return a function from a policy's action to its stored form and the environment's form."""

    def convert(action: Any) -> tuple[Any, Any]:
        try:
            stored = layout.from_env_single(action)
        except BadValueError as error:
            is_pair = isinstance(action, tuple) and len(action) == 2 and action[1] is None
            hint = " For a predict method, give the object that it belongs to." * is_pair
            raise OgiveError(f"The policy answered {action!r:.60}, and {error}.{hint}") from None
        return stored, layout.to_env_sequence(stored[None])[0]

    if layout.kind == "discrete":
        cached = lru_cache(4096)(convert)
        return lambda x: cached(x) if isinstance(x, INTEGER_TYPES) else convert(x)
    if not (isinstance(layout, RawActions) and layout.space.dtype.kind == "f"):
        return convert
    shape, dtype = layout.space.shape, layout.space.dtype
    limit = float(np.finfo(dtype).max)

    def convert_vector(action: Any) -> tuple[Any, Any]:
        """Skip the general checks for a vector of the right shape and a finite norm."""
        is_flat = isinstance(action, float) or (
            type(action) is list and all(isinstance(x, float) for x in action)
        )
        array = np.array(action, ndmin=1) if is_flat else action
        is_valid = type(array) is np.ndarray and array.shape == shape and array.dtype.kind == "f"
        if is_valid and math.hypot(*array.tolist()) < limit:
            return array.astype(dtype), array.astype(dtype)
        return convert(action)

    return convert_vector if len(shape) == 1 else convert
