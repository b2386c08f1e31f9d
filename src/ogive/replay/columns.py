"""What one slot of replay holds. A column's dtype has the shape of one slot's value in it."""

import numpy as np

from ogive.core.observations import MASK
from ogive.core.spec import EnvironmentSpec
from ogive.core.trajectory import ACTOR_ERROR, EXPLORED, NO_ERROR

ABSENT = {("obs", MASK): True, ("signals", ACTOR_ERROR): NO_ERROR}
"""The nonzero defaults of columns that a trajectory may lack."""


def get_column_dtypes(env_spec: EnvironmentSpec) -> dict[str, dict[str, np.dtype]]:
    """Return the fixed columns by table. Only the newest frame of a stack is stored."""
    actions, stacks = env_spec.actions, env_spec.stacked_frames > 0
    obs = {
        leaf.name: np.dtype((leaf.dtype, leaf.shape[stacks and not leaf.added :]))
        for leaf in env_spec.leaves
    }
    if env_spec.masked and actions.discrete_actions:
        obs[MASK] = np.dtype((bool, actions.discrete_actions.output_shape))
    steps: dict[str, np.dtype] = {
        "action": np.dtype((actions.dtype, actions.shape)),
        "rewards": np.dtype((float, (env_spec.reward_count,))),
        "terminated": np.dtype(bool),
        "drawable": np.dtype(bool),  # it holds a step, and no frame of its stack is overwritten
    }
    if stacks:
        steps["history"] = np.dtype("i2")  # the episode's earlier frames that are in its stack
    extras = {EXPLORED: np.dtype(bool), ACTOR_ERROR: np.dtype("f4")}
    return {"obs": obs, "steps": steps, "signals": extras}


def get_slot_bytes(env_spec: EnvironmentSpec) -> int:
    return sum(
        dtype.itemsize for table in get_column_dtypes(env_spec).values() for dtype in table.values()
    )
