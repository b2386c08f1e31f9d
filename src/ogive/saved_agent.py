"""Converts an agent to and from a checkpoint's tree."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ogive.builders.configuration import reconfigure_agent
from ogive.builders.registry import make_builder
from ogive.checkpoints.arrays import flatten_pytree, restore_pytree
from ogive.checkpoints.file import read_checkpoint
from ogive.config.files import serialize_settings
from ogive.core.errors import OgiveError
from ogive.core.spec import EnvironmentSpec
from ogive.datasets.source import LogSource
from ogive.environments.source import EnvSource
from ogive.evaluation.predictor import Predictor
from ogive.forecasting.correction import CriticCorrection
from ogive.imitation.record import BaselineRecord
from ogive.networks.custom import Encoder
from ogive.networks.models import Model
from ogive.networks.modules import replace_fields
from ogive.training.history import History
from ogive.training.problem import Problem
from ogive.training.schedule import TrainingSchedule

RETURN_SETTINGS = (
    *("risk", "num_acting_quantiles", "eval_deterministic", "eval_epsilon", "noise_std"),
    *("gamma", "clip_rewards", "life_loss_ends_return", "sticky_actions"),
)
"""Settings that change the policy or its returns for fixed weights, invalidating a forecast."""


@dataclass(frozen=True)
class SavedAgent:
    predictor: Predictor
    steps: int
    schedule: TrainingSchedule
    history: History
    encoder_seed: int | None
    """The seed that initialized the user's encoder, if there is one."""
    training: dict[str, Any] | None = None
    """The trainer's state."""
    problem: Problem = field(default_factory=Problem)
    baseline: BaselineRecord | None = None

    def to_tree(self) -> dict[str, Any]:
        predictor = self.predictor
        tree = {
            "settings": serialize_settings(predictor.settings),
            "interface": predictor.env_spec.to_json(),
            "model": flatten_pytree(replace_fields(predictor.model, forecast=None)),
            "correction": flatten_pytree(predictor.model.forecast),
            "return_origin": predictor.model.objective.return_offset,
            "encoder_seed": self.encoder_seed,
            "signals": {
                augmentation.name: augmentation.get_inference_fields()
                for augmentation in predictor.augmentations
            },
            "datasets": predictor.datasets,
            "steps": self.steps,
            "plan": self.schedule._asdict(),
            "problem": dataclasses.asdict(self.problem),
        }
        if self.baseline:
            snapshots = self.baseline.snapshots if self.training else {}
            tree["baseline"] = vars(self.baseline) | {"snapshots": snapshots}
        if self.training:
            tree |= {"training": self.training, "history": dataclasses.asdict(self.history)}
        return tree

    @staticmethod
    def from_tree(
        tree: dict[str, Any],
        encoder: Encoder | None,
        source: EnvSource | None = None,
        changes: dict[str, Any] | None = None,
        *,
        changes_env: bool = False,
    ) -> "SavedAgent":
        """Restore an agent with `changes` to its settings, ready to train on `source` if given."""
        if "forecast" in tree:
            raise OgiveError("This file holds a forecast, and an agent is needed here.")
        settings = reconfigure_agent(tree["settings"], source, changes or {})
        env_spec, steps = EnvironmentSpec.from_json(tree["interface"]), tree["steps"]
        _check_encoder_given(tree, encoder)
        builder = make_builder(settings, env_spec)
        # An encoder's untrained random values, such as a permutation, need the original seed.
        model = _restore_model(builder.build_model(encoder, tree["encoder_seed"]), tree)
        augmentations = tuple(
            augmentation.restore_state(tree["signals"][augmentation.name])
            for augmentation in builder.build_augmentations()
        )
        history = History(**tree.get("history", {"logged_at": steps, "evaluated_at": steps}))
        current_settings = serialize_settings(settings)
        previous_values = {
            name: old
            for name, old in tree["settings"].items()
            if old != current_settings[name]
            and repr(old) != repr(current_settings[name])  # NaN differs from itself
        }
        if steps and previous_values:
            history.earlier_settings.append([steps, previous_values])
        schedule = TrainingSchedule(**tree["plan"])
        if "total_steps" in previous_values:
            schedule = schedule._replace(automatic=settings.total_steps is None, start=0)
        training = tree.get("training")
        changes_env |= "env_kwargs" in previous_values.keys() & (changes or {}).keys()
        if changes_env or previous_values.keys() & RETURN_SETTINGS:
            training = training and training | {"stage": None}
        elif tree["correction"]:
            model = replace_fields(model, forecast=CriticCorrection.from_arrays(tree["correction"]))
        predictor = Predictor(model, env_spec, settings, augmentations)
        predictor.datasets = tree["datasets"]
        problem = Problem(**tree["problem"])
        baseline = BaselineRecord(**tree["baseline"]) if "baseline" in tree else None
        if baseline and changes_env:
            baseline.evaluations = {}
        elif baseline and previous_values.keys() & RETURN_SETTINGS:
            baseline.evaluations.pop("agent", None)
        # Without its snapshots or a simulator, it trains on as an ordinary agent.
        if baseline and source and ((steps and not training) or isinstance(source, LogSource)):
            baseline = None
        seed = tree["encoder_seed"]
        return SavedAgent(predictor, steps, schedule, history, seed, training, problem, baseline)


def load_policy(file: Path, encoder: Encoder | None = None, if_needed: bool = False) -> SavedAgent:
    """Load `file` for inference, skipping the slow validation of its replay buffer.

    With `if_needed`, `encoder` is ignored if the agent was trained without one.
    """
    tree = read_checkpoint(file, skip=["training"])
    unused = if_needed and tree.get("encoder_seed") is None
    return SavedAgent.from_tree(tree, None if unused else encoder)


def _check_encoder_given(tree: dict[str, Any], encoder: Encoder | None) -> None:
    if (tree["encoder_seed"] is None) != (encoder is None):
        raise OgiveError(
            "This agent has an encoder of your own, and a checkpoint holds no code. Give it again, "
            "as encoder= or --encoder module:function."
            if encoder is None
            else "This agent was trained without an encoder of your own. Leave encoder out."
        )


def _restore_model(model: Model, tree: dict[str, Any]) -> Model:
    model_shapes, saved_shapes = (
        {name: array.shape for name, array in arrays.items()}
        for arrays in (flatten_pytree(model), tree["model"])
    )
    if tree["encoder_seed"] is not None and model_shapes != saved_shapes:
        raise OgiveError(
            "This encoder's weights differ from the saved ones. Give the same encoder."
        )
    return restore_pytree(model, tree["model"]).replace_objective(
        return_offset=tree["return_origin"]
    )
