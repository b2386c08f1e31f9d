"""Migrates a checkpoint's tree from format 1 to format 2."""

import re
from typing import Any

import numpy as np

from ogive.config.versions import get_preset_implied_values, strip_version
from ogive.core.spec import EnvironmentSpec

Tree = dict[str, Any]

_FIELDS_IN_2 = {
    **dict.fromkeys(("network", "torso", "weights", "readout", "dense", "moments"), ""),
    "inputs": "observations",
    "actor": "policy",
    "images": "image_encoder",
    "custom": "user_encoder",
    "layers": "layer",
    "hidden": "last_hidden",
    "embedding": "level_embedding",
    "proposal": "fraction_proposal",
    "spread": "std",
    "centre": "return_mean",
    "unit": "return_std",
    "ends": "support",
    "policy_moments": "policy_optimizer",
    "critic_moments": "critic_optimizer",
    "mu": "first_moment",
    "nu": "second_moment",
    "scale": "returns",
    "low": "min",
    "high": "max",
}


def migrate_settings(saved: Tree) -> Tree:
    """Migrate saved settings. Format 1 had no forecast phase, and `paper` still has none."""
    values = strip_version(saved) | get_preset_implied_values(saved)
    return {"forecast_share": 0.0} | values if values.get("preset") == "paper" else values


def migrate_format_1(tree: Tree) -> None:
    tree |= {"return_origin": 0.0, "correction": {}}
    tree["plan"] = {"automatic": True, "start": 0}  # format 1 does not say who set `total_steps`
    if "settings" in tree:
        tree["settings"] = migrate_settings(tree["settings"])
    budget = tree.pop("budget", None)
    fields = "start", "lowest", "highest"
    tree["signals"] = {"budget": dict(zip(fields, budget, strict=True))} if budget else {}
    if interface := tree.get("interface"):
        interface["signals"] = ["budget"] * interface.pop("budgeted")
    if "model" in tree:
        model = tree["model"] = _migrate_arrays(tree["model"], "", tree)
        if "policy/std" in model:  # a Gaussian policy, whose deterministic action was its mean
            far = np.full_like(model["policy/std"], 1e18)
            model["action_bounds"] = np.stack([-far, far])
    if "training" in tree:
        _migrate_training(tree["training"], tree)


def _migrate_arrays(old: Tree, prefix: str, tree: Tree) -> Tree:
    """Rename the arrays from attribute paths, and add statistics for integer observations."""
    new = {}
    for name, array in old.items():
        parts = re.findall(r"observation\[.*\]|[^.]+", name)
        new["/".join(filter(None, (_FIELDS_IN_2.get(part, part) for part in parts)))] = array
    has_model = any(name.startswith(f"{prefix}critic/") for name in new)
    if has_model and tree["settings"]["normalize_observations"]:
        for leaf in EnvironmentSpec.from_json(tree["interface"]).leaves:
            at, ones = f"{prefix}observations/{leaf.name}/", np.ones(leaf.shape, np.float32)
            if leaf.kind != "image" or leaf.dtype != "bool":
                new[f"{at}mean"] = new.get(f"{at}mean", 0 * ones)
                new[f"{at}mean_remainder"] = 0 * ones
                new[f"{at}std"] = np.sqrt(new.pop(f"{at}variance", ones))
                new[f"{at}count"] = new.get(f"{at}count", 1) * ones
    return {name: np.asarray(array) for name, array in new.items()}


def _migrate_training(training: Tree, tree: Tree) -> None:
    learner = training["learner"] = _migrate_arrays(training["learner"], "target/", tree)
    seen = training.pop("returns_seen", np.zeros(2, np.float32))
    largest = float(np.abs([*seen, learner["returns/min"], learner["returns/max"]]).max())
    running = {}
    if actor := training["actor"]:
        running["0"] = actor["episodes"].pop("discounted")
        actor |= {"signals": {}, "deployed": False}
        if draws := actor.pop("budgets"):
            draws |= {"running": running["0"], "range": draws.pop("budget")[1:]}
            actor["signals"]["budget"] = draws
    starts = training.pop("budgets")
    training["signals"] = {"budget": starts} if starts else {}
    training["observations"] = {}
    training["rewards"] = {
        "steady": None,
        "peaks": [largest] * 3,
        "range": seen,
        "running": running,
    }
    replay = training.get("replay", {})
    for table in filter(None, (replay, replay.get("demonstrations"))):
        steps = table["storage"]["steps"]
        table["storage"]["signals"] = {
            "actor_error": steps.pop("actor_error"),
            "explored": np.zeros(steps["drawable"].shape, bool),
        }
