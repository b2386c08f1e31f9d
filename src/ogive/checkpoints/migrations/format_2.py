"""Migrates a checkpoint's tree from format 2 to format 3."""

import numpy as np

from ogive.checkpoints.migrations.format_1 import Tree, migrate_settings

_LEARNER_PREFIXES = {
    "target/critic/": "critics/critic/target/",
    "critic_optimizer/": "critics/critic/optimizer/",
    "returns/": "critics/critic/returns/",
    "target/soft_critics/": "critics/soft_critics/target/",
    "soft/opt_state/": "critics/soft_critics/optimizer/",
    "soft/returns/": "critics/soft_critics/returns/",
}
_COUNT_NAMES = {
    "stored": "stored_steps",
    "owed": "pending_work",
    "updates": "update_count",
    "pretraining": "pretraining_updates",
}


def migrate_format_2(tree: Tree) -> None:
    """Update `tree`, an agent's or a forecast's, in place."""
    if columns := tree.get("forecast", tree).get("interface", {}).get("columns"):
        _migrate_columns(columns)
    if "forecast" in tree:
        tree["forecast"]["model_error"] = None
        return
    tree["datasets"] = {}  # format 2 does not record the episodes that an agent was trained on
    tree["problem"] = _build_problem(tree)
    if "settings" in tree:
        tree["settings"] = migrate_settings(tree["settings"])
    if "training" in tree:
        _migrate_training(tree["training"])


def _migrate_columns(columns: Tree) -> None:
    """Format 2 had `categories_first` for an inferred observation space, and sorted all labels."""
    observation, is_inferred = columns["observation"], columns.pop("categories_first")
    indices = range(len(observation))
    columns["order"] = sorted(indices, key=lambda index: is_inferred and not observation[index][1])
    columns["inferred_spaces"] = ["observation"] * is_inferred
    columns["sorted_roles"] = []
    columns["sorted_labels"] = [name for name, x in (*observation, *columns["action"]) if x]


def _build_problem(tree: Tree) -> Tree:
    """Of the environments' identities, format 2 recorded only the id and `had_eval_env`."""
    env_id = repr((tree.get("settings", {}).get("env") or "").rpartition(":")[2])
    env = {"id": env_id} if 2 < len(env_id) <= 60 else {}  # a longer one is stored as a digest
    return {"env": env, "eval_env": {} if tree.get("history", {}).get("had_eval_env") else None}


def _migrate_training(training: Tree) -> None:
    arrays, rewards = training["learner"], training["rewards"]
    for old, new in _LEARNER_PREFIXES.items():
        for name in [name for name in arrays if name.startswith(old)]:
            arrays[new + name.removeprefix(old)] = arrays.pop(name)
    # Format 2 kept the largest magnitudes of three iterations, and format 3 those of two steps.
    rewards |= {"peaks": [peak for peak in rewards["peaks"] if peak][-2:], "logged_sum": 0.0}
    rewards["implied_range"] = rewards.pop("steady")
    samples = training.pop("observations")
    is_sparse = samples.keys() == {"samples", "counts"} and "stride" not in samples["samples"]
    training["normalizer"] = samples if is_sparse else {"samples": samples}
    training["key"] = np.random.SeedSequence(training.pop("rng")["state"]["state"]).generate_state(
        2
    )
    training["carry"] = _build_carry(training)
    replay = training.get("replay") or {}
    for table in filter(None, (replay, replay.get("demonstrations"))):
        steps = table["storage"]["steps"]
        steps["rewards"] = steps.pop("reward")[:][..., None]  # the first slice reads a large array


def _build_carry(training: Tree) -> Tree:
    """Remove each trainer's own entries from `training`, and return them."""
    if counts := training.pop("counts", None):
        return {_COUNT_NAMES[name]: count for name, count in counts.items()}
    if rollout := training.pop("waiting", None):
        rollout["rewards"] = rollout.pop("reward")[..., None]
        rollout["extras"] = rollout.pop("signals")
    return {"critic_metrics": training.pop("critic_metrics", {}), "rollout": rollout}
