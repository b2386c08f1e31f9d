"""`ogive eval`."""

import json
import sys
import warnings
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import ogive
from ogive.cli.options import Best, EncoderName, EnvOverride, RiskSpec, RunPath, resolve_env_id
from ogive.core.imports import import_encoder

if TYPE_CHECKING:
    from ogive.evaluation.evaluate import Evaluation

QUANTILE_LEVELS = (0.05, 0.25, 0.5, 0.75, 0.95)


def evaluate(
    run: RunPath,
    episodes: Annotated[int, typer.Option(help="Number of evaluation episodes.")] = 10,
    seed: Annotated[int, typer.Option(help="Seeds the episodes.")] = 0,
    env: EnvOverride = None,
    best: Best = False,
    risk: RiskSpec = None,
    encoder: EncoderName = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    video: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Record an episode, as .mp4 or .gif.")
    ] = None,
    video_seconds: Annotated[
        float, typer.Option(metavar="S", help="Maximum video length, in seconds.")
    ] = 60,
) -> None:
    """Evaluate a trained agent, with confidence intervals. With --risk, it acts on that measure."""
    from ogive.core.disk import translate_write_errors, write_atomically
    from ogive.logging.checkpoint_lookup import find_checkpoint
    from ogive.saved_agent import load_policy

    if video:
        from ogive.evaluation.video import check_video

        with translate_write_errors(video):
            check_video(video, video_seconds)
        video = video.absolute()  # a simulator may change the working directory
    agent = load_policy(find_checkpoint(run, best=best), import_encoder(encoder))
    predictor, settings = agent.predictor, agent.predictor.settings
    env, deterministic = resolve_env_id(env, settings.env), settings.eval_deterministic
    # An environment may print, and stdout must hold only the JSON object.
    with redirect_stdout(sys.stderr):
        if video:
            from ogive.evaluation.episodes import validate_rollout_args
            from ogive.evaluation.video import write_video

            validate_rollout_args(env, episodes, seed)
            video_policy = predictor.with_risk(risk)
            with write_atomically(video) as temp_path:
                suffix = video.suffix.lower()
                last_frame = write_video(
                    temp_path, suffix, video_policy, env, seed, deterministic, video_seconds
                )
        result = ogive.evaluate(
            predictor, env, episodes, seed, deterministic=deterministic, risk=risk
        )
    quantiles, measures, notes = _compute_tails(result, risk or settings.risk)
    if as_json:
        metadata = {"algo": settings.algo, "env": env, "steps": agent.steps}
        metadata |= {"video": str(video)} if video else {}
        scores = {"returns": result.returns.tolist(), "lengths": result.lengths.tolist()}
        groups = {"quantiles": quantiles, "measures": measures, "info": result.info_means()}
        tails = {
            name: {key: estimate.as_dict() for key, estimate in group.items()}
            for name, group in groups.items()
        }
        moments = {"mean": result.mean(), "std": result.std()}
        moments["distinct_episodes"] = result.distinct_episodes
        print(json.dumps(metadata | moments | tails | {"notes": [*result.notes, *notes]} | scores))
        return
    print(
        f"{settings.algo} on {env} after {agent.steps:,} steps: return {result.mean():.5g} "
        f"± {result.std():.3g} over {episodes} episodes "
        f"(lowest {result.returns.min():.5g}, highest {result.returns.max():.5g})"
    )
    print("With 95% intervals:")
    rows = measures | {f"quantile {level}": estimate for level, estimate in quantiles.items()}
    rows |= result.info_means()
    lines = (f"  {name:<20}{estimate!r}" for name, estimate in rows.items())
    print(*lines, *result.notes, *notes[:1], sep="\n")
    if video:
        part = "an episode of" if last_frame.final else "an episode's first"
        print(f"Video of {part} {last_frame.step:,} steps, scoring {last_frame.score:.5g}: {video}")


def _compute_tails(
    result: "Evaluation", risk: str
) -> tuple[dict[str, Any], dict[str, Any], list[str]]:
    """Return the quantiles and risk measures of `result`, and the warnings that they raised."""
    from ogive.config.risk import Risk

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        measures = {spec: result.risk(spec) for spec in ("mean", str(Risk.parse(risk)), "cvar:0.1")}
        quantiles = {str(level): result.quantile(level) for level in QUANTILE_LEVELS}
    return quantiles, measures, list(dict.fromkeys(str(each.message) for each in caught))
