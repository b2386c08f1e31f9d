"""An actor whose environments are in JAX, so that a whole rollout is one compiled loop."""

import dataclasses
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ogive.actors.actor import Actor
from ogive.actors.exploration import Exploration, TrainingProgress
from ogive.core.observations import CARRY, BadValueError, Observations
from ogive.core.trajectory import Flags, Trajectory
from ogive.environments.augmentations import AugmentationTracker, StateAugmentation
from ogive.environments.compiled.batch import Dynamics, EnvState, JaxEnvs, copy_to_host
from ogive.environments.info import InfoValues
from ogive.networks.compilation import jit
from ogive.networks.inference import Inference, step_with_weight_noise
from ogive.networks.inputs import Obs
from ogive.networks.models import Model


@dataclass
class CompiledActor(Actor):
    """All randomness outside the simulator is sampled before the loop."""

    _envs: JaxEnvs

    def _run_rollout(
        self,
        policy: Inference,
        obs: Observations,
        exploration: Exploration,
        trackers: list[AugmentationTracker],
        length: int,
        progress: TrainingProgress,
    ) -> tuple[Trajectory, Flags, list[InfoValues], Observations]:
        envs, augmentations = self._envs, [tracker.augmentation for tracker in trackers]
        noise = exploration.sample_rollout_noise(
            policy.model, length, progress, self._episodes["length"] < length
        )
        shape = length, envs.num_envs
        starts = {
            x.augmentation.name: np.broadcast_to(x.sample_initial_values(shape), shape)
            for x in trackers
        }
        ranges = np.array([[x.lowest, x.highest] for x in augmentations], np.float32)
        templates = tuple(
            dataclasses.replace(x, start=0, lowest=0, highest=0) for x in augmentations
        )
        args = policy.model.prune_for_acting(), envs.running, obs, *noise, starts, ranges
        try:
            envs.running, *results = _scan_rollout(envs.dynamics, templates, *args)
        except BadValueError as error:
            raise envs.make_step_error(error, 1) from error
        obs, (observed, action, outcome) = copy_to_host(results)
        ended, valid = outcome.ended, np.ones(shape, bool)
        first = np.vstack([self._episodes["length"] == 0, ended[:-1]])
        rewards = outcome.reward.astype(float)[..., None]
        columns = rewards, outcome.next_obs, outcome.terminated, first, valid
        trajectory, infos = Trajectory(observed, action, *columns, {}), []
        envs.check_rollout(trajectory, ended)
        for time in range(length if outcome.info else 0):
            numbers = envs.extract_info_values(
                {key: column[time] for key, column in outcome.info.items()}
            )
            infos += self._info.step(numbers, valid[time], ended[time])
        return trajectory, ended, infos or [{}] * int(ended.sum()), obs


@partial(jit, static_argnums=(0, 1))
def _scan_rollout(
    dynamics: Dynamics,
    templates: tuple[StateAugmentation, ...],
    model: Model,
    env_state: EnvState,
    obs: Obs,
    noise: Float[Array, "time envs ..."],
    weight_noise: Float[Array, "envs size"] | None,
    starts: dict[str, Float[Array, "time envs"]],
    ranges: Float[Any, "augmentations 2"],
) -> tuple[EnvState, Obs, Any]:
    augmentations = [
        dataclasses.replace(template, lowest=lowest, highest=highest)
        for template, (lowest, highest) in zip(templates, ranges, strict=True)
    ]

    def step(carry: tuple[EnvState, Obs], row: Any) -> tuple[Any, Any]:
        (env_state, obs), (noise, starts) = carry, row
        output = jax.vmap(partial(step_with_weight_noise, model))(obs, noise, weight_noise)
        env_state, outcome = dynamics.step(env_state, output.action)
        carried = {
            x.name: x.compute_next_value(obs[x.name][:, 0], outcome.reward)[:, None]
            for x in augmentations
        }
        initial = {name: start[:, None] for name, start in starts.items()}
        if output.carry is not None:
            carried[CARRY], initial[CARRY] = output.carry, jnp.asarray(model.init_carry())[None]
        current = {
            name: jnp.where(outcome.ended[:, None], initial[name], carried[name])
            for name in carried
        }
        outcome = outcome._replace(next_obs=outcome.next_obs | carried)
        return (env_state, dynamics.get_observations(env_state) | current), (
            obs,
            output.action,
            outcome,
        )

    (env_state, obs), steps = jax.lax.scan(step, (env_state, obs), (noise, starts))
    return env_state, obs, steps
