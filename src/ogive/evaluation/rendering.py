"""An episode as rendered images, each with the return that the agent predicted there."""

import inspect
import math
import os
import sys
import warnings
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from importlib import import_module
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from jaxtyping import Shaped, UInt8

from ogive.core.errors import OgiveError, make_missing_extra_error
from ogive.distributions.distribution import Distribution, LearnedDistribution
from ogive.environments.atari import FRAME_SKIP, AtariEnvs
from ogive.environments.options import EnvOptions
from ogive.environments.registry import find_spec, get_env_family
from ogive.environments.source import EnvSource
from ogive.evaluation.episodes import EpisodeRunner
from ogive.evaluation.predictor import Predictor

RgbImage = UInt8[np.ndarray, "height width 3"]
ImagePair = tuple[RgbImage | None, RgbImage | None]
"""The image before a step, if requested, and the one after it, if the episode ended."""

DEFAULT_FPS = 15
"""For an environment without `render_fps` metadata."""
ATARI_FPS = 60
ATARI_SCREEN = {"grayscale": False, "img_height": 210, "img_width": 160}


class Frame(NamedTuple):
    step: int
    score: float
    """The raw rewards so far."""
    predicted: Distribution
    final: bool
    """The episode is over. The prediction is the last step's."""


def render_episode(
    predictor: Predictor,
    env: str,
    seed: int,
    deterministic: bool,
    max_fps: float,
    seconds: float,
    save: Callable[[RgbImage], None],
) -> tuple[list[Frame], float]:
    """Return up to `seconds` of frames, and the frame rate. Pass each image to `save`."""
    renderer: _Renderer | _AtariRenderer

    def wrap(inner: gym.Env) -> gym.Env:
        nonlocal renderer
        renderer = _Renderer(inner, spec.id)
        return renderer

    spec, source = find_spec(env), EnvSource(env, wrap)
    options = predictor.env_options
    kwargs = source.select_env_kwargs(options)
    if get_env_family(spec) == "atari" and (spec.kwargs | kwargs).get("obs_type") != "ram":
        renderer = _AtariRenderer(spec, replace(options, env_kwargs=kwargs), seed)
    else:
        _prepare_to_render(spec)
        kwargs = kwargs | {"render_mode": "rgb_array"}
    options = replace(options, env_kwargs=kwargs)
    frames, score = [], 0.0
    steps = iter(EpisodeRunner(predictor, source, 1, seed, deterministic, options))
    with closing(steps), warnings.catch_warnings():  # type: ignore[type-var]
        warnings.filterwarnings("ignore", ".*not in the possible render_modes")
        for time, (obs, action, step, *_) in enumerate(steps):
            before, after = renderer.get_images(action)
            stride = math.ceil(renderer.fps / max_fps)
            renderer.should_render = (time + 1) % stride == 0
            if before is not None or after is not None:
                values, weights = predictor.predict_on_policy_returns(obs, action)
                predicted = LearnedDistribution(values[0], weights[0])
            if before is not None:
                save(before)
                frames.append(Frame(time, score, predicted, final=False))
            score += float(step.reward[0])
            if after is not None:
                save(after)
                frames.append(Frame(time + 1, score, predicted, final=True))
            elif before is not None and time + stride > seconds * renderer.fps:
                break
    return frames, renderer.fps / stride


class _Renderer(gym.Wrapper):
    """Renders within `step`, since an episode that ends is reset at once."""

    should_render = True

    def __init__(self, env: gym.Env, name: str) -> None:
        super().__init__(env)
        self._name = name
        declared = env.metadata.get("render_fps")
        self.fps = (
            float(declared) if isinstance(declared, int | float) and declared > 0 else DEFAULT_FPS
        )

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        before, result = self._render() if self.should_render else None, self.env.step(action)
        self._latest = before, self._render() if result[2] or result[3] else None
        return result

    def get_images(self, action: Shaped[np.ndarray, "1 ..."]) -> ImagePair:
        return self._latest

    def _render(self) -> RgbImage:
        try:
            return _to_rgb_image(self.env.render(), self._name)
        except OgiveError:
            raise
        except Exception as error:
            if isinstance(error, gym.error.DependencyNotInstalled) and "pygame" in str(error):
                raise make_missing_extra_error("video", f"A video of {self._name}") from error
            raise OgiveError(
                f"{self._name} failed to render: {error!r}. Fix its render, or leave out --video."
            ) from error


class _AtariRenderer:
    """ALE's vector environment cannot render, so a full-color replica takes the same actions."""

    should_render = True

    def __init__(self, spec: EnvSpec, options: EnvOptions, seed: int) -> None:
        self._replica = AtariEnvs(replace(spec, kwargs=spec.kwargs | ATARI_SCREEN), 1, options)
        self._frames = self._replica.reset(seed)["observation"]
        self.fps = ATARI_FPS / options.env_kwargs.get("frameskip", FRAME_SKIP)

    def get_images(self, action: Shaped[np.ndarray, "1"]) -> ImagePair:
        before = self._frames[0, -1].copy() if self.should_render else None
        step = self._replica.step(action)
        self._frames = step.obs["observation"]
        return before, step.next_obs["observation"][0, -1] if step.ended[0] else None


def _to_rgb_image(rendered: Any, name: str) -> RgbImage:
    """Convert gray, RGB or RGBA, as bytes or as floats in [0, 1] (MinAtar), to RGB bytes."""
    array = np.asarray(rendered)
    array = array[..., None] if array.ndim == 2 else array
    has_image_shape = array.ndim == 3 and array.shape[2] in (1, 3, 4) and array.size
    if not (has_image_shape and array.dtype.kind in "buif"):
        got = f"shape {array.shape}" if array.ndim else type(rendered).__name__
        raise OgiveError(
            f"{name}'s render gave {got}. Under render_mode='rgb_array', have it return an array "
            "of shape (height, width, 3)."
        )
    if array.dtype.kind in "bf" and array.max() <= 1:
        array = array * 255.0
    return np.broadcast_to(array[..., :3].clip(0, 255), (*array.shape[:2], 3)).astype(np.uint8)


def _prepare_to_render(spec: EnvSpec) -> None:
    """Configure headless rendering, and raise if `spec` cannot render RGB arrays."""
    for name in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):
        os.environ.setdefault(name, "dummy")
    if sys.platform == "linux" and not os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY"}:
        os.environ.setdefault("MUJOCO_GL", "egl")
    if getattr(spec.entry_point, "__module__", "").startswith("ogive.environments.compiled"):
        raise OgiveError(f"{spec.id} is in JAX, and draws no pictures. Give one that does as env.")
    declared = getattr(spec.entry_point, "metadata", None)
    modes = declared.get("render_modes") if isinstance(declared, dict) else None
    make = spec.entry_point
    arguments = inspect.signature(make).parameters.values() if callable(make) else ()
    takes_mode = any(arg.name == "render_mode" or arg.kind == arg.VAR_KEYWORD for arg in arguments)
    if (lacks_rgb := bool(modes and "rgb_array" not in modes)) or not takes_mode:
        raise OgiveError(
            f"{spec.id} has no 'rgb_array' render mode. Give it a render_mode argument, and a "
            "render that returns an RGB image." + f" Its metadata lists only {modes}." * lacks_rgb
        )
    # Gymnasium's viewer prints tracebacks from its destructor if it fails to start.
    backend = os.environ.get("MUJOCO_GL")
    if get_env_family(spec) == "mujoco" and backend in ("egl", "osmesa"):
        try:
            import_module(f"mujoco.{backend}").GLContext(1, 1).free()
        except Exception as error:
            raise OgiveError(
                f"{spec.id} renders with OpenGL, and {backend} did not start: {error!r}. Install "
                "EGL or OSMesa, and set MUJOCO_GL to egl or osmesa."
            ) from error
