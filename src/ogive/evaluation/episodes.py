"""Rollouts of whole episodes, which do not modify the agent."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial, singledispatch
from typing import Any

import numpy as np

from ogive.config.env_kwargs import merge_env_kwargs
from ogive.config.values import MAX_EPISODES, MAX_WORKERS
from ogive.core.errors import OgiveError, validate_integer
from ogive.core.observations import Observations
from ogive.core.spec import EnvironmentSpec
from ogive.environments.augmentations import AugmentationTracker
from ogive.environments.options import EnvOptions
from ogive.environments.rollout import Indices, TimeStep, rollout
from ogive.environments.source import EnvLike, EnvSource
from ogive.evaluation.predictor import Predictor
from ogive.networks.inference import call_in_padded_batches
from ogive.networks.policy import PolicyStep

NOISE_BLOCK_STEPS = 32


@singledispatch
def get_predictor(policy: Any) -> Predictor | None:
    """Return the predictor of `policy`, or None if it is external. Ogive's types register here."""
    return None


@get_predictor.register
def _return_predictor(agent: Predictor) -> Predictor:
    return agent


@dataclass(frozen=True)
class EpisodeRunner:
    predictor: Predictor
    source: EnvSource
    episodes: int
    seed: int
    deterministic: bool
    options: EnvOptions | None = None
    """Unset, the agent's own."""

    @property
    def env_spec(self) -> EnvironmentSpec:
        return self.predictor.env_spec

    def __iter__(self) -> Iterator[TimeStep]:
        predictor = self.predictor
        trackers = list(map(AugmentationTracker, self.predictor.augmentations))
        options = self.options or resolve_env_options(predictor.env_options, self.source, None)
        options = replace(options, logged=predictor.env_spec)
        envs = self.source.open_for_evaluation(self.episodes, self.seed, options)
        with closing(envs), envs.use_env_rngs():
            predictor.env_spec.check_compatible(envs.env_spec)
            yield from rollout(
                envs,
                predictor.inference.augment_initial_obs(envs.reset(self.seed), trackers),
                self._make_selector(envs.num_envs),
                partial(predictor.inference.augment_step, trackers=trackers),
                episode_count=self.episodes,
                max_length=predictor.settings.eval_max_steps,
            )

    def _make_selector(self, row_count: int) -> Callable[..., PolicyStep]:
        """Each episode has its own noise, which therefore does not depend on `row_count`."""
        predictor, rngs = self.predictor, dict[int, np.random.Generator]()
        shape = NOISE_BLOCK_STEPS, *predictor.env_spec.actions.output_shape
        noise, rows = np.zeros((row_count, *shape), np.float32), np.arange(row_count)

        def select_action(obs: Observations, episodes: Indices, times: Indices) -> PolicyStep:
            offsets = times % NOISE_BLOCK_STEPS
            for row in () if self.deterministic else np.flatnonzero(offsets == 0).tolist():
                if times[row] == 0:
                    rngs[row] = np.random.default_rng([self.seed, 3, episodes[row]])
                noise[row] = predictor.model.sample_noise(rngs[row], shape)
            return call_in_padded_batches(predictor.inference.step, obs, noise[rows, offsets])

        return select_action


def with_workers(options: EnvOptions, env_workers: Any) -> EnvOptions:
    if (workers := validate_integer("env_workers", env_workers, 0)) > MAX_WORKERS:
        raise OgiveError(f"env_workers is past the limit of {MAX_WORKERS}.")
    return replace(options, env_workers=workers, copies_differ=workers > 0)


def resolve_env_options(saved: EnvOptions | None, source: EnvSource, env_kwargs: Any) -> EnvOptions:
    """Return the `saved` options of an agent or a forecast, with the user's `env_kwargs`."""
    saved = saved or EnvOptions()
    kwargs = source.select_env_kwargs(saved) if env_kwargs is None else env_kwargs
    if not isinstance(kwargs, dict):
        raise OgiveError(f"env_kwargs must be a dict, not {kwargs!r:.60}.")
    return replace(saved, env_kwargs=merge_env_kwargs(saved.env_kwargs, kwargs))


def validate_rollout_args(env: EnvLike, episodes: int, seed: int) -> tuple[EnvSource, int, int]:
    episodes, seed = validate_integer("episodes", episodes, 1), validate_integer("seed", seed, 0)
    if episodes > MAX_EPISODES:
        raise OgiveError(f"episodes is past the limit of {MAX_EPISODES:,}.")
    return EnvSource(env), episodes, seed
