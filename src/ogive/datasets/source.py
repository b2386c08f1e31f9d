"""An `EnvSource` for offline RL, which holds a dataset instead of an environment."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ogive.config.algorithms import get_algorithm
from ogive.config.values import parse_column_names
from ogive.core.errors import OgiveError
from ogive.core.spec import EnvironmentSpec
from ogive.datasets.conforming import conform_logs
from ogive.datasets.logs import Logs
from ogive.datasets.reading import TABLE_ARGUMENTS, is_table, read_logs
from ogive.datasets.spaces import convert_to_continuous_actions
from ogive.environments.options import EnvOptions
from ogive.environments.source import EnvSource


class LogSource(EnvSource):
    """A dataset, which can be neither cloned nor stepped."""

    def __init__(self, logs: Logs, file: str | None) -> None:
        self.logs, self.id, self.is_instance, self.states_time_limit = logs, file, True, False
        self._env = self._cached_env = None  # type: ignore[assignment]

    @property
    def traits(self) -> set[str]:
        return {"logs"}

    @property
    def fixed_count(self) -> None:
        return None

    def select_env_kwargs(self, options: EnvOptions) -> dict[str, Any]:
        return {}

    def infer_spec(self, options: EnvOptions) -> EnvironmentSpec:
        if options.time_limit == "horizon":
            raise OgiveError("Logs have no time limit to observe. Put the time left in a column.")
        if options.logged:
            self.logs = conform_logs(self.logs, options.logged)
        return replace(self.logs.env_spec, image_layout=options.image_layout)


def make_source(env: Any, algo: str, settings: Mapping[str, Any]) -> EnvSource:
    if not (isinstance(env, Logs) or is_table(env)):
        return EnvSource(env)
    if get_algorithm(algo).policy_step:
        raise OgiveError(
            f"{algo} is on-policy, so it needs a simulator. For logs, use qrdqn "
            "with discrete actions, and d4pg with continuous ones."
        )
    file = None if isinstance(env, Logs) else os.fspath(env)
    logs = env if file is None else read_logs_from_settings(env, settings)
    kinds = get_algorithm(algo).family.actions
    logs = convert_to_continuous_actions(logs) if "continuous" in kinds else logs
    if (kind := logs.env_spec.actions.kind) not in kinds:
        raise OgiveError(
            f"{algo} cannot take these logs' {kind} actions, {logs.action_space}. From logs, "
            "qrdqn learns discrete actions and d4pg continuous ones, and no algorithm learns both "
            "at once. To read numbers as the other kind, give action_space=, such as "
            "'Box(0, 1000)' or 'Discrete(4)'."
        )
    return LogSource(logs, file)


def read_logs_from_settings(file: Any, settings: Mapping[str, Any]) -> Logs:
    names = {name: settings.get(name) for name in TABLE_ARGUMENTS}
    return read_logs(
        file, **names | {name: parse_column_names(names[name]) for name in TABLE_ARGUMENTS[:2]}
    )
