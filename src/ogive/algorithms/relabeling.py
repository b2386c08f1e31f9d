"""Budget relabeling. A budget does not affect the dynamics, so replay can substitute any other."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray
from scipy.special import ndtri

from ogive.core.trajectory import Batch
from ogive.networks.inputs import Obs
from ogive.networks.models import Model
from ogive.networks.risk_objective import BUDGET

JITTER_STD = 0.5
"""The std of the noise added to a stored budget, in units of the return scale."""
QUANTILE_NOISE_STD = 1.5
"""Every second budget is sampled around its state's α quantile, with this std in return stds."""


def relabel_budgets(
    batch: Batch, model: Model, return_scale: Float[Array, ""], key: PRNGKeyArray
) -> Batch:
    """Resample the budgets in `batch`: exploration makes them differ from the greedy policy's."""
    if BUDGET not in batch.obs:
        return batch
    assert model.objective.risk.cvar_parameters
    z_score = float(ndtri(min(model.objective.risk.cvar_parameters[0], 0.5)))

    def sample_near_quantile(obs: Obs, noise: Float[Array, "1"]) -> Float[Array, "1"]:
        z = model.predict_returns(obs, None)
        std = jnp.sqrt(z.weights @ (z.values - z.mean()) ** 2) + 0.25 * return_scale
        return z.mean() + std * (z_score + QUANTILE_NOISE_STD * noise)

    noise = jax.random.normal(key, batch.obs[BUDGET].shape)
    return_offset = model.objective.return_offset
    subset = jax.tree.map(lambda column: column[:, ::2], (batch.obs, noise))
    budget = batch.obs[BUDGET] - return_offset + JITTER_STD * return_scale * noise
    budget = budget.at[:, ::2].set(jax.vmap(jax.vmap(sample_near_quantile))(*subset))
    # The stored next budget may have been clipped, so recompute it.
    discount = jnp.where(batch.discount > 0, batch.discount, 1)
    next_budget = (budget - batch.reward[..., None]) / discount[..., None]
    return batch._replace(
        obs=batch.obs | {BUDGET: return_offset + budget},
        next_obs=batch.next_obs | {BUDGET: return_offset + next_budget},
    )
