"""Gradient steps, with an optimizer and a learning rate for each parameter group."""

from typing import Any

import equinox as eqx
import jax
import optax
from jaxtyping import Array, Float

from ogive.algorithms.soap import scale_by_soap
from ogive.config.values import NOT_A_SETTING
from ogive.distributions.atoms import Scalar
from ogive.networks.layers import HiddenLayer
from ogive.networks.modules import FRACTIONS, MAIN, STATISTICS, label_parameter_groups

OptState = Any


class Optimizer(eqx.Module):
    learning_rate: Scalar
    adam_epsilon: Scalar
    max_grad_norm: Scalar | None
    fraction_learning_rate: Scalar
    fraction_optimizer: str = eqx.field(static=True)
    weight_decay: Scalar | None = None
    momentum: float = eqx.field(static=True, default=0.9, metadata=NOT_A_SETTING)
    weight_norm: bool = eqx.field(static=True, default=False)
    optimizer: str = eqx.field(static=True, default="adam")

    def init(self, network: eqx.Module) -> OptState:
        return self._make_transformation(network).init(network)

    def step(
        self, network: Any, opt_state: OptState, gradient: Any, lr_scale: Float[Array, ""]
    ) -> tuple[Any, OptState]:
        rates = {MAIN: self.learning_rate, FRACTIONS: self.fraction_learning_rate, STATISTICS: 0}
        directions, opt_state = self._make_transformation(network).update(gradient, opt_state)
        directions = jax.tree.map_with_path(self._add_weight_decay, directions, network)
        updates = jax.tree.map(
            lambda group, direction: -rates[group] * lr_scale * direction,
            *(label_parameter_groups(network), directions),
        )
        network = eqx.apply_updates(network, updates)
        return _normalize_weights(network) if self.weight_norm else network, opt_state

    def _add_weight_decay(self, path: Any, direction: Array, array: Array) -> Array:
        if self.weight_decay is None or getattr(path[-1], "name", None) != "weight":
            return direction
        return direction + self.weight_decay * array

    def _make_transformation(self, network: Any) -> optax.GradientTransformation:
        max_norm = self.max_grad_norm
        clip = optax.identity() if max_norm is None else optax.clip_by_global_norm(max_norm)
        rmsprop = optax.scale_by_rms(decay=0.95, eps=1e-5, eps_in_sqrt=False)
        for_fractions = rmsprop if self.fraction_optimizer == "rmsprop" else optax.scale_by_adam()
        scale_by = scale_by_soap if self.optimizer == "soap" else optax.scale_by_adam
        transforms = {
            MAIN: optax.chain(clip, scale_by(self.momentum, eps=self.adam_epsilon)),
            FRACTIONS: optax.chain(clip, for_fractions),
            STATISTICS: optax.set_to_zero(),
        }
        used_groups = set(jax.tree.leaves(label_parameter_groups(network)))
        return optax.partition(
            {name: transforms[name] for name in used_groups}, label_parameter_groups
        )


def _normalize_weights(network: Any) -> Any:
    """Normalize hidden weights, whose growth would lower the effective rate (Lyle et al. 2024)."""
    return jax.tree.map(
        lambda node: node.normalize_weights() if isinstance(node, HiddenLayer) else node,
        network,
        is_leaf=lambda node: isinstance(node, HiddenLayer),
    )
