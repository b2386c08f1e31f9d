"""Inference outside training: validates inputs, and returns actions and distributions."""

from contextlib import suppress
from typing import Any

import numpy as np
from jaxtyping import Float, Shaped

from ogive.config.resolve import validate_settings, warn_if_too_few_quantiles
from ogive.config.risk import Risk
from ogive.config.schema import Settings
from ogive.core.errors import OgiveError
from ogive.core.observations import MASK, BadValueError, Observations, get_batch_size
from ogive.core.spec import EnvironmentSpec
from ogive.distributions.distribution import Distribution
from ogive.distributions.interpolation import compute_slice_means
from ogive.environments.augmentations import StateAugmentation, read_augmented_observation
from ogive.environments.masks import add_observed_mask
from ogive.environments.matching import read_named_mask
from ogive.environments.options import EnvOptions
from ogive.evaluation.predicted_distributions import (
    CriticDistribution,
    ForecastDistribution,
    warn_if_out_of_support,
)
from ogive.networks.inference import Inference, call_in_padded_batches
from ogive.networks.models import Model
from ogive.networks.modules import replace_fields
from ogive.networks.policy import PolicyStep

ACTION_TOLERANCE = 1e-4
"""In half-widths of the action bounds. Allows for a round trip through environment units."""


class Predictor:
    def __init__(
        self,
        model: Model,
        env_spec: EnvironmentSpec,
        settings: Settings,
        augmentations: tuple[StateAugmentation, ...] = (),
    ) -> None:
        self.model, self.env_spec, self.settings = model, env_spec, settings
        self.augmentations, self.inference = augmentations, Inference(model)
        self._by_risk: dict[Risk, Predictor] = {}
        self.datasets: dict[str, dict[str, np.ndarray]] = {}
        """Which logged episodes it was trained on, as `datasets/holdout.py` records them."""

    @property
    def added_leaves(self) -> dict[str, dict[str, float]]:
        """The `start`, `low` and `high` of each leaf that Ogive adds to an observation."""
        return {
            augmentation.name: {
                "start": augmentation.start,
                "low": augmentation.value_bounds[0],
                "high": augmentation.value_bounds[1],
            }
            for augmentation in self.augmentations
        }

    @property
    def env_options(self) -> EnvOptions:
        return self.settings.build_options(EnvOptions)

    def with_risk(self, risk: str | None) -> "Predictor":
        """Return a predictor with the same weights that acts on the measure `risk`."""
        if risk is None or (measure := Risk.parse(risk)) == self.model.objective.risk:
            return self
        if measure not in self._by_risk:
            adapt = self._adapt_budget if self.settings.episode_risk else self._replace_risk
            self._by_risk[measure] = adapt(measure)
        return self._by_risk[measure]

    def _adapt_budget(self, measure: Risk) -> "Predictor":
        augmentations = tuple(
            augmentation.adapt_to_risk(measure) for augmentation in self.augmentations
        )
        return Predictor(self.model, self.env_spec, self.settings, augmentations)

    def _replace_risk(self, measure: Risk) -> "Predictor":
        if not self.model.compares_actions:
            raise OgiveError(
                f"This agent learned its policy for risk {self.settings.risk}. Only Q-learning, or "
                "an agent that minds a CVaR under risk_scope='episode', can change its rule. "
                f"Train an agent with risk='{measure}'."
            )
        changes = {"risk": str(measure), "risk_scope": "step"}
        settings = validate_settings(self.settings.algo, dict(self.settings) | changes)
        warn_if_too_few_quantiles(settings)
        model = self.model.replace_objective(risk=measure)
        return Predictor(model, self.env_spec, settings, self.augmentations)

    def without_forecast(self) -> "Predictor":
        model = replace_fields(self.model, forecast=None)
        return Predictor(model, self.env_spec, self.settings, self.augmentations)

    def step(self, obs: Observations, rng: np.random.Generator | None) -> PolicyStep:
        """Return actions in the agent's units, which are deterministic if `rng` is None."""
        shape = (get_batch_size(obs), *self.env_spec.actions.output_shape)
        noise = np.zeros(shape, np.float32) if rng is None else self.model.sample_noise(rng, shape)
        return call_in_padded_batches(self.inference.step, obs, noise)

    def predict_returns(
        self, obs: Observations, action: Shaped[np.ndarray, "batch ..."] | None = None
    ) -> tuple[Float[np.ndarray, "batch n"], Float[np.ndarray, "batch n"]]:
        """Return the atoms (values, weights) of the return after `action`, or else the policy's."""
        if action is not None or self.model.forecast is None:
            return call_in_padded_batches(self.inference.predict_returns, obs, action)
        values, _ = call_in_padded_batches(self.inference.predict_forecast, obs, None)
        return values, np.full_like(values, 1 / values.shape[-1])

    def predict_on_policy_returns(
        self, obs: Observations, action: Shaped[np.ndarray, "batch ..."]
    ) -> tuple[Float[np.ndarray, "batch n"], Float[np.ndarray, "batch n"]]:
        """Predict the return of an on-policy `action`. A forecast already includes action noise."""
        uses_action = self.model.values_actions and self.model.forecast is None
        return self.predict_returns(obs, action if uses_action else None)

    def predict(
        self,
        observation: Any,
        mask: Any,
        rng: np.random.Generator | None,
        state: Any = None,
        episode_start: Any = None,
    ) -> tuple[Any, Any]:
        """Return the action and the recurrent state, which is `state` for a feedforward policy."""
        obs, single = self.read_observation(observation, mask, selects_action=True)
        output = self.step(self._add_state(obs, state, episode_start), rng)
        layout = self.env_spec.actions
        actions = (layout.to_env_sequence if single else layout.to_env)(output.action)
        actions = columns.decode_actions(actions) if (columns := self.env_spec.columns) else actions
        return actions[0] if single else actions, state if output.carry is None else output.carry

    def predict_distribution(
        self, observation: Any, action: Any, mask: Any, state: Any = None, episode_start: Any = None
    ) -> Distribution:
        selects_action = action is None and self.model.compares_actions
        obs, single = self.read_observation(observation, mask, selects_action=selects_action)
        lacks_mask = self.env_spec.masked and self.model.compares_actions and MASK not in obs
        if self.model.forecast and lacks_mask:
            return self.without_forecast().predict_distribution(
                observation, action, mask, state, episode_start
            )
        if action is not None:
            action = self._read_action(action, get_batch_size(obs))
        obs, rows = self._add_state(obs, state, episode_start), 0 if single else slice(None)
        on_policy = np.full(get_batch_size(obs), self.model.forecast is not None)
        if on_policy.any() and action is not None:
            distances = np.abs(action - self.step(obs, None).action)
            on_policy = distances.reshape(len(on_policy), -1).max(axis=1) <= ACTION_TOLERANCE
        if not (self.model.forecast and on_policy.any()):
            return CriticDistribution(*(each[rows] for each in self.predict_returns(obs, action)))
        values, in_support = call_in_padded_batches(self.inference.predict_forecast, obs, None)
        if not on_policy.all():
            other = Distribution(*self.predict_returns(obs, action))
            below = np.cumsum(other.weights, axis=-1) - other.weights
            sliced = compute_slice_means(other.values, other.weights, below, values.shape[-1])
            values = np.where(on_policy[:, None], values, sliced)
        z = ForecastDistribution(values[rows])
        z.episodes = int(self.model.forecast.episodes)
        source = np.where(on_policy & in_support, "forecast", "critic")
        z.familiar, z.source = (each.item() if single else each for each in (in_support, source))
        warn_if_out_of_support(
            in_support, z.episodes, "The answer is the critic's, and may be far off."
        )
        return z

    def read_observation(
        self, observation: Any, mask: Any, *, selects_action: bool
    ) -> tuple[Observations, bool]:
        """Return the batch, and whether `observation` was unbatched. Selection may need a mask."""
        names = self.env_spec.augmentations
        try:
            obs, single = read_augmented_observation(self.env_spec, observation)
        except BadValueError as error:
            hint = "Give what the environment returns, or a batch of that."
            if added := names + ("time left",) * (self.settings.time_limit == "horizon"):
                hint = (
                    f"This agent also observes the {' and the '.join(added)}, so step "
                    "`agent.wrap(env)`."
                )
            for augmentation in self.augmentations if self.env_spec.columns else ():
                hint += f" In a row, the {augmentation.name} starts at {augmentation.start:.6g}."
            raise OgiveError(f"The {error}. {hint}") from None
        if self.env_spec.columns:
            mask = read_named_mask(observation, mask, self.env_spec)
        if mask is None and not (self.env_spec.masked or self.env_spec.mask_leaves):
            return obs, single
        return self._attach_mask(obs, mask, is_required=selects_action), single

    def _add_state(self, obs: Observations, state: Any, episode_start: Any) -> Observations:
        """Return `obs` with the recurrent `state`, which a feedforward policy ignores."""
        if (initial := self.model.init_carry()) is None:
            return obs
        rows = get_batch_size(obs)
        carry = _to_array(state)
        first = _to_array(episode_start)
        if state is not None and np.atleast_2d(carry).shape != (rows, len(initial)):
            actual = f"has shape {carry.shape}" if carry.ndim else f"is {state!r:.60}"
            raise OgiveError(
                f"state must hold finite numbers in shape ({rows}, {len(initial)}), a row for each "
                f"observation, and it {actual}. Give what predict last returned for these "
                "environments, or None at the start."
            )
        is_valid = first.shape in ((), (rows,)) and np.isin(first, (0, 1)).all()
        if episode_start is not None and not is_valid:
            raise OgiveError(
                f"episode_start must hold a true or false for each of the {rows} observations, "
                f"and it is {episode_start!r:.60}."
            )
        if state is None and (first == 0).any():
            raise OgiveError(
                "state is None, but episode_start is False, so this agent would act without its "
                "memory of the episode. Give the state that predict last returned."
            )
        return self.inference.attach_carry(obs, None if state is None else carry, first == 1)

    def _attach_mask(self, obs: Observations, value: Any, *, is_required: bool) -> Observations:
        actions, rows = self.env_spec.actions, get_batch_size(obs)
        if value is not None:
            obs[MASK] = actions.read_mask(value, rows)
        add_observed_mask(obs, self.env_spec)
        if MASK in obs:
            if not obs[MASK].any(axis=-1).all():
                raise OgiveError("The action mask allows no action. Allow at least one.")
        elif is_required and self.env_spec.masked:
            raise OgiveError(
                "This agent was trained with action masks, so it never learned what a forbidden "
                "action does. Give action_mask=, all true where everything is allowed."
            )
        return obs

    def _read_action(self, action: Any, rows: int) -> Shaped[np.ndarray, "rows ..."]:
        if not self.model.values_actions:
            raise OgiveError(
                f"{self.settings.algo}'s critic knows states only, so it takes no action. Leave it "
                "out, or use an agent that values actions, such as qrdqn or d4pg."
            )
        action = columns.encode_actions(action) if (columns := self.env_spec.columns) else action
        if self.env_spec.action_space.shape == (1,) and np.ndim(action) == 0:
            action = [action]
        actions = self.env_spec.actions.from_env(action)
        if len(actions) not in (1, rows):
            raise OgiveError(
                f"There are {len(actions)} actions for {rows} observations. Give one for each."
            )
        return np.broadcast_to(actions, (rows, *actions.shape[1:]))


def _to_array(value: Any) -> Float[np.ndarray, "..."]:
    """Return `value` as a float array, or a scalar NaN unless it is all finite."""
    with suppress(TypeError, ValueError):
        if np.isfinite(numbers := np.asarray(value, np.float32)).all():
            return numbers
    return np.array(np.nan)
