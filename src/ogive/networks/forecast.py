"""The interface of a model's optional forecast of its policy's true return distribution."""

from abc import abstractmethod
from typing import Any, NamedTuple

import equinox as eqx
from jaxtyping import Array, Bool, Float, Int, Shaped

from ogive.networks.inputs import Obs


class ForecastOutput(NamedTuple):
    values: Float[Any, "*batch n"]
    """Equally weighted, in ascending order."""
    familiar: Bool[Any, "*batch"]
    """Whether the observation is in the support of the forecast's data."""


class PolicyForecast(eqx.Module):
    """A forecast that is valid for one set of weights and one way of selecting actions."""

    episodes: Int[Array, ""]
    """The number of episodes that it was fitted to."""

    @abstractmethod
    def __call__(self, model: Any, obs: Obs) -> ForecastOutput:
        """Predict the return at `obs` of the policy of `model`, which holds this forecast."""

    @abstractmethod
    def predict_action_returns(self, model: Any, obs: Obs, action: Shaped[Array, "..."]) -> Any:
        """Return the critic's `Atoms` for `action`, shifted by the forecast's mean correction."""
