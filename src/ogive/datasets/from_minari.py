"""Reads a Minari dataset as `Logs`, without downloading or creating an environment."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from ogive.core.errors import OgiveError
from ogive.core.imports import import_extra
from ogive.core.observations import MASK, BadValueError
from ogive.core.spec import EnvironmentSpec
from ogive.datasets.logs import Episode, Logs
from ogive.environments.augmentations import split_augmentations
from ogive.environments.masks import add_observed_mask, get_info_mask
from ogive.environments.wrappers import extend_space

_READ_ERRORS = (OSError, ValueError, LookupError, AssertionError, TypeError, ImportError)


def read_minari_logs(source: Any, agent: EnvironmentSpec | None = None) -> Logs:
    """Read `source`: a Minari dataset, its directory, or its local id.

    State augmentations like the `agent`'s that were recorded through `wrap` belong to another
    agent, and are dropped.
    """
    name = str(source.id if hasattr(source, "storage") else source)
    try:
        dataset = source if hasattr(source, "storage") else _open_dataset(name)
    except _READ_ERRORS as error:
        raise OgiveError(f"Cannot read the dataset {name!r}: {error}") from error
    if not dataset.total_steps:
        raise OgiveError(f"The dataset {name!r} holds no steps. Record some episodes.")
    space, augmentations = dataset.observation_space, tuple[str, ...]()
    if dataset.storage.jpeg_encoding and _has_jpeg(space):
        warnings.warn(
            f"The dataset {name!r} stores its images as JPEG, so these differ from what the "
            "environment shows. Record them with minari.DataCollector(env, jpeg_encoding=False).",
            stacklevel=2,
        )
    if agent and space == extend_space(
        agent.observation_space, agent.augmentations, -np.inf, np.inf
    ):
        space, augmentations = agent.observation_space, agent.augmentations
    layout = agent.image_layout if agent else "auto"
    env_spec = EnvironmentSpec(space, dataset.action_space, layout, raw_actions=True)
    episodes, episode_index = [], 0
    try:
        for episode in dataset.iterate_episodes():
            if len(episode.rewards):
                episodes.append(_convert_episode(episode, env_spec, augmentations))
            episode_index += 1
    except (BadValueError, *_READ_ERRORS) as error:
        raise OgiveError(
            f"Cannot read episode {episode_index} of the dataset {name!r}: {error}."
        ) from error
    return Logs.from_episodes(env_spec, episodes)


def _convert_episode(
    episode: Any, env_spec: EnvironmentSpec, augmentations: tuple[str, ...]
) -> Episode:
    observations, _ = split_augmentations(
        env_spec.observation_space, augmentations, episode.observations
    )
    (obs, _) = env_spec.observations.read_batch(observations)
    reward = np.asarray(episode.rewards, float)
    action, discrete = env_spec.actions.from_env(episode.actions), env_spec.actions.discrete_actions
    if {len(action), *(len(column) - 1 for column in obs.values())} != {len(reward)}:
        raise BadValueError("it needs an action for each reward, and one more observation")
    if not np.isfinite(reward).all():
        raise BadValueError("a reward is not finite")
    if discrete and (mask := get_info_mask(episode.infos or {})) is not None:
        allowed = env_spec.actions.read_mask(mask, len(reward) + 1)
        if (allowed != discrete.valid_action_mask).any():
            obs[MASK] = allowed
    add_observed_mask(obs, env_spec)
    return Episode(obs, action, reward, not episode.terminations[-1])


def _has_jpeg(space: spaces.Space) -> bool:
    """Return whether Minari treats any part of `space` as an image."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return any(map(_has_jpeg, space.values() if isinstance(space, spaces.Dict) else space))
    minari = import_extra("minari", "demos", "A Minari dataset")
    return minari.dataset.minari_storage.is_image_space(space)


def _open_dataset(name: str) -> Any:
    minari = import_extra("minari", "demos", "A Minari dataset")
    path = Path(name).expanduser()
    root = path if path.is_dir() else minari.storage.get_dataset_path(name)
    data_directory = root / "data" if (root / "data").is_dir() else root
    if not (data_directory / "metadata.json").is_file():
        raise OgiveError(
            f"{name!r} is no .csv or .parquet file, no Minari dataset directory, and no id of one "
            "on this machine. `minari list local` lists those, and `minari download` gets others."
        )
    # Without stored spaces, Minari would import and create any environment that the dataset names.
    metadata = minari.dataset.minari_storage.MinariStorage.read_raw_metadata(data_directory)
    if not {"observation_space", "action_space"} <= set(metadata):
        raise ValueError("its metadata does not hold its spaces")
    return minari.MinariDataset(data_directory)
