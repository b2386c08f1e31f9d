"""The training state: one immutable pytree, which each iteration replaces."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import UInt32

from ogive.algorithms.base import LearnerState
from ogive.checkpoints.arrays import flatten_pytree, restore_pytree
from ogive.environments.augmentations import StateAugmentation
from ogive.networks.compilation import jit
from ogive.networks.models import Model
from ogive.normalization.observations import Normalizer
from ogive.normalization.rewards import RewardTransform


class TrainState(NamedTuple):
    """Everything that training changes, except the environments and the replay buffer."""

    learner: LearnerState
    normalizer: Normalizer
    rewards: RewardTransform
    key: UInt32[Any, "2"]
    """The data of a JAX key, from which all of the learner's random numbers derive."""
    carry: dict[str, Any]
    """What a trainer passes from one iteration to the next, such as its pending update count."""
    augmentations: tuple[StateAugmentation, ...] = ()
    step: int = 0

    def split_key(self) -> tuple["TrainState", np.random.Generator]:
        """Return the state with the next key, and a generator for the host seeded by this one.

        On a CPU, each call site of `jax.random.split` takes a fraction of a second to compile.
        """
        rng = np.random.default_rng(self.key)
        return self._replace(key=rng.integers(2**32, size=2, dtype=np.uint32)), rng

    def to_tree(self) -> dict[str, Any]:
        """Return a checkpoint's entries. The model and `step` are stored with the policy."""
        return {
            "learner": flatten_pytree(self.learner.replace_model(None)),
            "normalizer": _get_data_fields(self.normalizer),
            "rewards": _get_data_fields(self.rewards),
            "key": self.key,
            "carry": self.carry,
            "signals": {each.name: each.get_state() for each in self.augmentations},
        }

    def replace_from_tree(self, tree: dict[str, Any]) -> "TrainState":
        """Return the state in `tree`, which `to_tree` made, with this one's model and settings."""
        template = self.learner.replace_model(None)
        if any(name.startswith("anchor/") for name in tree["learner"]):
            template = template._replace(anchor=make_clone(self.learner.model))
        optional = flatten_pytree({"shrinkage": template.shrinkage})  # a setting may enable it
        learner = restore_pytree(template, optional | tree["learner"])
        return TrainState(
            learner.replace_model(self.learner.model),
            dataclasses.replace(self.normalizer, **tree["normalizer"]),
            dataclasses.replace(self.rewards, **tree["rewards"]),
            tree["key"],
            {name: tree["carry"].get(name, value) for name, value in self.carry.items()},
            tuple(each.restore_state(tree["signals"][each.name]) for each in self.augmentations),
            self.step,
        )


@jit
def make_clone(model: Model) -> Model:
    """Return `model.make_clone()`, in 32 bits and on the device of `model`."""
    return model.make_clone()


def make_key(seed: int) -> UInt32[np.ndarray, "2"]:
    """Return the first `TrainState.key` of a run with this `seed`."""
    return np.random.SeedSequence([seed, 2]).generate_state(2)


def _get_data_fields(node: Any) -> dict[str, Any]:
    fields = (field for field in dataclasses.fields(node) if not field.metadata.get("static"))
    return {field.name: getattr(node, field.name) for field in fields}
