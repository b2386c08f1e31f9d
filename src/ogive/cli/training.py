"""`ogive train` and `ogive resume`."""

import itertools
import os
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ogive.cli.options import (
    Algo,
    Assignments,
    ConfigFile,
    EncoderName,
    EnvOverride,
    Preset,
    RiskSpec,
    RunPath,
    parse_step_count,
    print_next_command,
    read_overrides,
    resolve_env,
    resolve_env_id,
)
from ogive.cli.policies import read_policy
from ogive.core.disk import translate_write_errors
from ogive.core.errors import OgiveError
from ogive.core.imports import import_encoder

if TYPE_CHECKING:
    from ogive.agent_state import AgentState

DEFAULT_STEPS = 100_000
EvalEnv = Annotated[
    str | None,
    typer.Option(metavar="ENV", help="Where to evaluate: an id, or module:function."),
]
Baseline = Annotated[
    str | None,
    typer.Option(metavar="POLICY", help="The policy to start from: module:function, or a run."),
]


def train(
    algo: Algo,
    env: Annotated[
        str, typer.Argument(help="A Gymnasium id, module:Id for your own, or a file of logs.")
    ],
    steps: Annotated[
        str | None, typer.Option(metavar="N", help="Environment steps.  [default: 100000]")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Seeds the whole run.  [default: 0]")] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Run directory.  [default: runs/ALGO-ENV-N]")
    ] = None,
    preset: Preset = None,
    risk: RiskSpec = None,
    config: ConfigFile = None,
    assignments: Assignments = None,
    encoder: EncoderName = None,
    eval_env: EvalEnv = None,
    baseline: Baseline = None,
) -> None:
    """Train an agent, online or by offline RL, with logs and checkpoints in a run directory."""
    from ogive.config.resolve import resolve_settings

    flags = {"total_steps": parse_step_count(steps), "seed": seed, "preset": preset, "risk": risk}
    given = read_overrides(config, assignments, **flags)
    resolve_settings(algo, given)  # rejects invalid settings before the slow imports
    given = {name: value for name, value in given.items() if name not in ("algo", "env")}
    # --steps is an argument of `learn`, which can be extended. The setting fixes the schedule.
    has_fixed_schedule = given.get("total_steps") and not steps
    learn_steps = None if has_fixed_schedule else given.pop("total_steps", None) or DEFAULT_STEPS

    from ogive.agent_state import AgentState
    from ogive.logging.run_directory import RunDirectory

    with nullcontext(out) if out else _create_run_directory(f"{algo}-{env}") as directory:
        agent = AgentState.create_new(
            algo,
            env,
            given,
            RunDirectory(directory),
            resolve_env(eval_env),
            import_encoder(encoder),
            baseline and read_policy(baseline, False, encoder),
        )
        _run_training(agent, learn_steps, directory, encoder)


def resume(
    run: RunPath,
    steps: Annotated[
        str | None, typer.Option(metavar="NEW_TOTAL", help="The new total number of steps.")
    ] = None,
    env: EnvOverride = None,
    assignments: Assignments = None,
    encoder: EncoderName = None,
    eval_env: EvalEnv = None,
    baseline: Baseline = None,
) -> None:
    """Resume training from a run's checkpoint."""
    from ogive.agent_state import AgentState
    from ogive.config.resolve import validate_settings
    from ogive.logging.checkpoint_lookup import find_checkpoint
    from ogive.saved_agent import load_policy

    file = find_checkpoint(run)
    saved = load_policy(file, import_encoder(encoder))
    settings = saved.predictor.settings
    changes = read_overrides(None, assignments, total_steps=parse_step_count(steps))
    validate_settings(settings.algo, {"head": settings.head, **changes}, whole=False)
    total = int(float(changes.get("total_steps") or settings.total_steps or DEFAULT_STEPS))
    if total < saved.steps and steps:
        raise OgiveError(f"--steps is the new total, and the run has taken {saved.steps:,}.")
    env = resolve_env_id(env, settings.env)
    if saved.steps >= total:
        print(f"The run has taken all its {total:,} steps. To train on, give a larger --steps.")
    changes = {name: changes[name] for name in changes.keys() - {"env"}} | {"total_steps": total}
    agent = AgentState.load(
        file,
        env,
        changes,
        file.parent,
        resolve_env(eval_env),
        import_encoder(encoder),
        baseline and read_policy(baseline, False, encoder),
    )
    _run_training(agent, None, file.parent, encoder)


def _run_training(agent: "AgentState", steps: int | None, out: Path, encoder: str | None) -> None:
    from ogive.datasets.reading import is_table

    last_metrics: dict[str, float] = {}

    def record_metrics(metrics: dict[str, float]) -> bool:
        if "eval/mean_reward" in metrics:
            last_metrics.clear()  # drop an earlier evaluation's confidence interval
        last_metrics.update(metrics)
        return True

    with closing(agent):
        agent.learn(steps, record_metrics, plain=True)
    if "eval/mean_reward" in last_metrics:
        print(_describe_score(last_metrics))
    elif "rollout/ep_rew_mean" in last_metrics:
        print(f"Score: {last_metrics['rollout/ep_rew_mean']:.5g} over the latest training episodes")
    if (record := agent.baseline_record) and (verdict := record.describe(agent.settings.measure)):
        print(verdict)
    env = agent.settings.env or ""
    repeated_options = ["--env", env] * (":" in env) + (["--encoder", encoder] if encoder else [])
    if is_table(env):
        return print_next_command("forecast", str(out), *repeated_options)
    return print_next_command("eval", str(out), *repeated_options)


def _describe_score(metrics: dict[str, float]) -> str:
    """Return the evaluation's mean with its confidence interval, and a note on any repeats."""
    from ogive.evaluation.repeats import describe_repeats

    episodes = int(metrics["eval/episodes"])
    text = f"Score: {metrics['eval/mean_reward']:.5g}"
    if (low := metrics.get("eval/mean_reward_low")) is not None:
        text += f" (95% interval of the mean: {low:.5g} to {metrics['eval/mean_reward_high']:.5g})"
    note = describe_repeats(int(metrics["eval/distinct_episodes"]), episodes)
    return f"{text} over {episodes:,} evaluation episodes" + (f". {note}" if note else "")


@contextmanager
def _create_run_directory(name: str) -> Iterator[Path]:
    """Create a unique run directory atomically, and remove it on exit if it is still empty."""
    for number in itertools.count(1):
        directory = Path("runs", re.sub(r"[^\w.-]+", "-", f"{name[:100]}-{number}"))
        with translate_write_errors(directory):
            directory.parent.mkdir(exist_ok=True)
            with suppress(FileExistsError):
                directory.mkdir()
                break
    try:
        yield directory
    finally:
        with suppress(OSError):
            os.removedirs(directory)
