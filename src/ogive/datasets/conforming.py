"""Converts a dataset's inferred spaces and labels to those of an agent."""

from dataclasses import replace
from typing import Any

from ogive.core.columns import fill_space, normalize_label, normalize_text
from ogive.core.errors import OgiveError
from ogive.core.observations import MASK, BadValueError, Observations
from ogive.core.spec import EnvironmentSpec
from ogive.datasets.logs import Logs
from ogive.environments.translation import Translation, find_indices


def conform_logs(logs: Logs, agent: EnvironmentSpec) -> Logs:
    """Convert `logs` to the spaces and labels of `agent`, if either came from a table."""
    source, target = logs.env_spec, replace(agent, augmentations=(), masked=logs.env_spec.masked)
    spaces = [(x.columns, x.observation_space, x.action_space) for x in (source, target)]
    if not (source.columns or target.columns) or spaces[0] == spaces[1]:
        return logs

    def convert_batch(role: str, batch: Any, table: dict[str, Any]) -> Any:
        """Convert a batch in the logs' space, which `table` holds by column."""
        if not target.columns:
            return Translation(role, source, target).to_simulator(batch)
        if not source.columns:
            return Translation(role, target, source).to_table(batch)
        columns = getattr(target.columns, role)
        values_by_name = {normalize_text(k): x for k, x in table.items()}
        codes = []
        for column in columns:
            if (key := normalize_text(column.name)) not in values_by_name:
                raise BadValueError(f"they have no column {column.name!r}")
            codes.append(column.encode_values(values_by_name[key]))
        codes = [codes[x] for x in target.columns.order] if role == "observation" else codes
        return fill_space(role, getattr(target, f"{role}_space"), codes)

    def convert_observations(obs: Observations) -> Observations:
        batch = convert_batch(
            "observation", logs.to_space_batch(obs, widen=True), logs.get_observation_columns(obs)
        )
        converted, _ = target.observations.read_batch(batch)
        if MASK in obs and source.actions.discrete_actions:
            indices = find_indices(*_list_mask_keys(target, source))
            if not indices.size or (indices < 0).any():
                raise BadValueError("their mask is for other actions")
            joined = obs[MASK][:, source.actions.discrete_actions.valid_action_mask][:, indices]
            converted[MASK] = target.actions.read_mask(joined, len(joined))
        return converted

    try:
        action = convert_batch("action", logs.action, logs.get_action_columns())
        target.actions.from_env(action)
        obs = convert_observations(logs.obs)
        finals = logs.finals and convert_observations(logs.finals)
    except BadValueError as error:
        raise OgiveError(f"These logs do not fit the agent: {error}.") from None
    same_kind = bool(source.actions.continuous_actions) == bool(target.actions.continuous_actions)
    probability = logs.action_probability if same_kind else None
    return replace(
        logs, env_spec=target, obs=obs, action=action, finals=finals, action_probability=probability
    )


def _list_mask_keys(agent: EnvironmentSpec, logs: EnvironmentSpec) -> tuple[list[Any], ...]:
    """Return a key for each value of the agent's joined mask, and of the logs'."""
    if not logs.columns:
        return Translation("action", agent, logs).list_mask_keys()
    if not agent.columns:
        return Translation("action", logs, agent).list_mask_keys()[::-1]
    return tuple(
        [
            (normalize_text(name), normalize_label(x))
            for name, labels in spec.action_choices.items()
            for x in labels
        ]
        for spec in (agent, logs)
    )
