"""Atari through ALE's vector environment, which skips, resizes and stacks frames."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from jaxtyping import Shaped

from ogive.core.errors import OgiveError
from ogive.core.imports import import_extra
from ogive.core.observations import Observations
from ogive.core.spec import EnvironmentSpec
from ogive.environments.base import Envs, Step
from ogive.environments.info import split_info_values
from ogive.environments.options import EnvOptions

FRAME_STACK_SIZE = 4
FRAME_SKIP = 4
SUPPORTED_KWARGS = (
    "repeat_action_probability",
    "full_action_space",
    "max_num_frames_per_episode",
    "frameskip",
    "noop_max",
)


class AtariEnvs(Envs):
    """An episode is a full game, with unclipped rewards.

    ALE's reward clipping (hides the score) and life options (restart the game) are disabled.
    """

    def __init__(self, spec: EnvSpec, num_envs: int, options: EnvOptions) -> None:
        for name in options.env_kwargs.keys() - SUPPORTED_KWARGS:
            raise OgiveError(f"Atari's env_kwargs are {', '.join(SUPPORTED_KWARGS)}, not {name!r}.")
        if options.time_limit == "horizon":
            raise OgiveError("Atari games have no horizon. Leave time_limit at 'truncation'.")
        # Override the id's frameskip, so that frames are skipped only once.
        kwargs: dict[str, Any] = {**spec.kwargs, "frameskip": FRAME_SKIP, **options.env_kwargs}
        if options.sticky_actions is not None:
            kwargs["repeat_action_probability"] = options.sticky_actions
        try:
            self._env = import_extra("ale_py.vector_env", "atari", spec.id).AtariVectorEnv(
                num_envs=num_envs,
                autoreset_mode="SameStep",
                stack_num=FRAME_STACK_SIZE,
                reward_clipping=False,
                use_fire_reset=False,
                **kwargs,
            )
        except (TypeError, gym.error.Error) as error:
            raise OgiveError(
                f"Cannot make {spec.id} with env_kwargs {options.env_kwargs}: {error}"
            ) from error
        spaces = (self._env.single_observation_space, self._env.single_action_space)
        super().__init__(EnvironmentSpec(*spaces, stacked_frames=FRAME_STACK_SIZE), num_envs)
        self._life_loss_ends_return = options.life_loss_ends_return
        self._lives, self.log_info = np.zeros(num_envs, int), options.log_info

    def _reset(self, seed: int) -> Observations:
        seeds = np.random.SeedSequence(seed).generate_state(self.num_envs) >> 1
        frames, info = self._env.reset(seed=seeds.astype(np.int32))
        self._lives, self._frames = info["lives"].copy(), frames
        return {"observation": frames}

    def _step(self, actions: Shaped[np.ndarray, "envs"]) -> Step:
        frames, reward, terminated, truncated, info = self._env.step(actions.astype(np.int64))
        ended = terminated | truncated
        next_obs = obs = {"observation": frames}
        if ended.any():
            final_frames = np.where(ended[:, None, None, None], info["final_obs"], frames)
            next_obs = {"observation": final_frames}
        if self._life_loss_ends_return:
            # Where a game ended, `lives` already belongs to the next one.
            terminated = terminated | (~ended & (info["lives"] < self._lives))
        self._lives, self._frames = info["lives"].copy(), frames
        logged_info = split_info_values(info, self.log_info, self.num_envs) if self.log_info else ()
        return Step(
            reward.astype(float), next_obs, terminated, ended, np.ones_like(ended), obs, logged_info
        )

    def get_raw_observations(self) -> list[Any]:
        return list(self._frames.copy())

    def close(self) -> None:
        self._env.close()
