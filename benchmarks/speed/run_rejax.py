"""Time Rejax, whose whole training is one compiled loop."""

import jax
import rejax
from timing import serve, specification

given = specification()
env = given["env"].removeprefix("gymnax/")
algorithm = getattr(rejax, given["algo"]).create(env=env, **given["settings"])
state = algorithm.init_state(jax.random.PRNGKey(0))
steps_each = algorithm.num_envs * getattr(algorithm, "num_steps", 1)
iterate = jax.jit(
    lambda state, count: jax.lax.fori_loop(
        0, count, lambda _, state: algorithm.train_iteration(state), state
    )
)


def train(steps: int) -> int:
    global state
    state = iterate(state, steps // steps_each)
    return int(state.global_step)


serve(train)
