"""The public `Agent` and `load`, which validate their arguments and delegate to `AgentState`."""

import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import gymnasium as gym

from ogive.agent_state import AgentState
from ogive.checkpoints.file import is_forecast_file, read_checkpoint
from ogive.config.risk import Risk
from ogive.config.schema import Settings
from ogive.core import notebook
from ogive.core.errors import OgiveError, format_suggestion
from ogive.datasets.logs import Logs
from ogive.distributions.distribution import Distribution
from ogive.environments.source import EnvLike
from ogive.evaluation.comparison import Comparison
from ogive.evaluation.episodes import get_predictor
from ogive.evaluation.predictor import Predictor
from ogive.forecasting.forecast import Forecast
from ogive.forecasting.forecaster import Forecaster
from ogive.logging.checkpoint_lookup import find_checkpoint
from ogive.logging.run_directory import RunDirectory
from ogive.networks.custom import Encoder

if TYPE_CHECKING:
    from matplotlib.axes import Axes

PathLike = str | os.PathLike[str]
Callback = Callable[["Agent", dict[str, float]], bool | None]


class Agent:
    """Learns a policy and the distribution of its return.

    Args:
        algo: A name from `ogive list`, such as `"dppo"`, `"fqf"` or `"d4pg"`.
        env: An id, a function that makes an environment, an instance or a vector environment. Or
            logs, or their file, to learn without a simulator. Steps then count updates.
        out: A new directory for logs and checkpoints. Without one, none are written.
        eval_env: Where periodic evaluation runs. By default, on new copies of `env`.
        encoder: A function of an observation space and a key, which gives an Equinox module that
            turns one observation into features.
        baseline: The policy to start from and to be compared with: anything that `compare` takes.
        **settings: Any that `ogive config ALGO` lists, such as `seed`, `preset` or `gamma`.
    """

    def __init__(
        self,
        algo: str,
        env: EnvLike | Logs,
        *,
        out: PathLike | None = None,
        eval_env: EnvLike | None = None,
        encoder: Encoder | None = None,
        baseline: Any = None,
        **settings: Any,
    ) -> None:
        directory = None if out is None else RunDirectory(Path(out))
        self._state = AgentState.create_new(
            algo, env, settings, directory, eval_env, encoder, baseline
        )

    @property
    def config(self) -> Settings:
        """The resolved settings, as attributes."""
        return self._state.settings

    @property
    def steps(self) -> int:
        """The environment steps taken in training."""
        return self._state.steps

    @property
    def baseline_comparison(self) -> Comparison | None:
        """`"baseline"` against `"agent"` on held-out episodes, at the end of the last `learn`."""
        record = self._state.baseline_record
        return record.make_comparison(self.config.measure) if record else None

    def learn(self, steps: int | None = None, callback: Callback | None = None) -> Self:
        """Train for `steps` more steps, rounded up to a whole iteration, or until `total_steps`.

        `callback(agent, metrics)` is called at each log, and stops training by returning `False`.
        """
        if callback is not None and not callable(callback):
            raise OgiveError("callback must be a function of (agent, metrics).")

        def on_log(metrics: dict[str, float]) -> bool:
            result = callback(self, metrics) if callback else None
            return result is None or bool(result)

        self._state.learn(steps, on_log, plain=False)
        return self

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        *,
        action_mask: Any = None,
        risk: str | None = None,
        **others: Any,
    ) -> tuple[Any, Any]:
        """Return the action for one `observation` or a batch, and the next `state`, as in SB3.

        With `deterministic`, it has no exploration noise.
        A recurrent agent needs the `state` that it last returned, or None at the start, and resets
        it where `episode_start` is true. Any other agent returns `state` unchanged.
        An agent that was trained with masks needs `action_mask`, unless observations hold it.
        `risk` overrides the risk measure by which a Q-learning agent selects actions.
        """
        _reject_unknown_arguments("predict", others)
        rng = None if deterministic else self._state.rng
        if (
            risk is not None
            and self.config.episode_risk
            and Risk.parse(risk) != self.config.measure
        ):
            raise OgiveError(
                "This agent's measure is set by the budget that it observes. Step "
                f"agent.wrap(env, risk={risk!r}), and give predict no risk."
            )
        predictor = self._state.predictor.with_risk(risk)
        return predictor.predict(observation, action_mask, rng, state, episode_start)

    def return_distribution(
        self,
        observation: Any,
        action: Any = None,
        *,
        action_mask: Any = None,
        state: Any = None,
        episode_start: Any = None,
        **others: Any,
    ) -> Distribution:
        """Return the discounted return's distribution after `action`, or the agent's own action.

        It is in reward units. `action_mask`, `state` and `episode_start` are as in `predict` for
        this `observation`.
        """
        _reject_unknown_arguments("return_distribution", others)
        return self._state.predictor.predict_distribution(
            observation, action, action_mask, state, episode_start
        )

    def wrap(self, env: gym.Env, risk: str | None = None) -> gym.Env:
        """Wrap `env` to add the remaining time or budget to observations, if the agent uses them.

        With `risk`, episodes start from the budget that is best for that measure.
        """
        return self._state.wrap(env, risk)

    def plot_frontier(self, risk: str | None = None, ax: "Axes | None" = None) -> "Axes":
        """Plot the predicted mean against tail risk at each CVaR level, under the episode scope.

        `risk` is the tail's risk measure, by default the agent's own. `ax` is Matplotlib's.
        """
        from ogive.evaluation import plots

        frontiers = (
            getattr(augmentation, "frontier", None)
            for augmentation in self._state.predictor.augmentations
        )
        if (frontier := next(filter(None, frontiers), None)) is None:
            raise OgiveError(
                "A frontier needs an agent that has learned with risk_scope='episode'."
            )
        return plots.plot_frontier(frontier, Risk.parse(risk or self.config.risk), ax)

    def save(self, path: PathLike, policy_only: bool = False) -> None:
        """Write a checkpoint to `path`. `policy_only` omits the training state."""
        self._state.save(Path(path), policy_only)

    def close(self) -> None:
        """Close the agent's environments and workers. A later `learn` creates new ones."""
        self._state.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Agent({self.config.algo!r}, {self.config.env!r}, steps={self.steps})"

    def _repr_html_(self) -> str:
        rows = {
            name: {"Latest": value} for name, value in self._state.history.get_metrics().items()
        }
        return notebook.render_paragraph(repr(self)) + notebook.render_table("Metric", rows)


def load(
    path: PathLike,
    env: EnvLike | Logs | None = None,
    *,
    out: PathLike | None = None,
    eval_env: EnvLike | None = None,
    encoder: Encoder | None = None,
    baseline: Any = None,
    **settings: Any,
) -> Any:
    """Load a checkpoint or run directory as an `Agent`, or a saved forecast as a `Forecast`.

    Nothing that the file names is imported or run.

    Args:
        path: A file from `Agent.save`, or a run directory.
        env: Required to continue training.
        out: The run's own directory, to continue its logs; or a new one.
        eval_env: Where periodic evaluation runs.
        encoder: The agent's own, if it had one.
        baseline: The agent's own, if it is not yet cloned, or to be compared with in a new `env`.
        **settings: Changes to the saved settings.
    """
    if is_forecast_file(file := find_checkpoint(Path(path))):
        if any(each is not None for each in (env, out, eval_env, encoder, baseline)) or settings:
            raise OgiveError(f"{file} is a forecast, which is loaded with no other arguments.")
        return Forecast(Forecaster.from_tree(read_checkpoint(file)))
    directory, agent = None if out is None else Path(out), object.__new__(Agent)
    agent._state = AgentState.load(
        Path(path), env, settings, directory, eval_env, encoder, baseline
    )
    return agent


@get_predictor.register
def _get_agent_predictor(agent: Agent) -> Predictor:
    return agent._state.predictor


def _reject_unknown_arguments(method: str, others: dict[str, Any]) -> None:
    for name in others:
        known = inspect.signature(getattr(Agent, method)).parameters.keys() - {"self", "others"}
        raise OgiveError(f"{method} has no argument {name!r}.{format_suggestion(name, known)}")
