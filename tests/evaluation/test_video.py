"""`ogive eval --video`, read back frame by frame."""

import json
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from export.helpers import randomize_weights
from extras import require_extra
from imageio_ffmpeg import get_ffmpeg_exe
from PIL import Image, ImageSequence

import ogive
from ogive.evaluation import estimates, video
from ogive.evaluation.episodes import EpisodeRunner
from ogive.evaluation.panel import HEIGHT, WIDTH, Panel, bin_atoms
from ogive.evaluation.predictor import Predictor
from ogive.evaluation.rendering import render_episode
from ogive.networks.policy import PolicyStep


class Dimmer(gym.Env):
    """Reward 1 per step, and the image brightens by 10. Prints to stdout, as simulators do."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    observation_space = gym.spaces.Box(0, np.inf, (1,))

    def __init__(self, render_mode=None, length=6, continuous=False, picture="grey", rate=10):
        self.action_space = gym.spaces.Box(-1, 1, (1,)) if continuous else gym.spaces.Discrete(2)
        self.length, self.picture, self.render_mode = length, picture, render_mode
        self.metadata = self.metadata | {"render_fps": rate}

    def reset(self, *, seed=None, options=None):
        print("resetting")
        self.time = 0
        return np.float32([0]), {}

    def step(self, action):
        self.time += 1
        return np.float32([self.time]), 1.0, self.time == self.length, False, {}

    def render(self):
        if self.picture == "breaks" and self.time == 3:
            raise RuntimeError("the lamp broke")
        return None if self.picture is None else np.full((7, 5, 3), 10 * self.time, np.uint8)


gym.register("Dimmer-v0", Dimmer)


def make_agent(env="Dimmer-v0", algo="qrdqn", **settings):
    replay = {} if algo == "dppo" else {"buffer_size": 1000}
    return ogive.Agent(algo, env, hidden_sizes=[4], **replay, **settings)


@pytest.fixture
def record(command, monkeypatch):
    monkeypatch.setattr(estimates, "RESAMPLES", 1)  # of the score, which is printed too

    def run(options, status=0, agent=None, **env_kwargs):
        (agent or make_agent(env_kwargs=env_kwargs)).save("agent.ogive", policy_only=True)
        return command(f"eval agent.ogive --episodes 1 {options}", status)

    return run


def render_frames(agent, seconds=60, deterministic=False):
    """Return the episode's frames, and their images."""
    images, given = [], (agent._state.predictor, agent.config.env, 0, deterministic)
    return render_episode(*given, 30, seconds, images.append)[0], images


def test_gif_shows_each_step_and_holds_last_frame(record):
    assert json.loads(record("--video 'new directory/a.GIF' --json"))["returns"] == [6]
    assert [path.name for path in Path("new directory").iterdir()] == ["a.GIF"]
    with Image.open("new directory/a.GIF") as gif:
        frames = [
            (each.convert("L"), each.info["duration"]) for each in ImageSequence.Iterator(gif)
        ]
    assert [frame.getpixel((100, 200)) for frame, _ in frames[:7]] == list(range(0, 70, 10))
    assert sum(duration for _, duration in frames) == 600 + 1000


def test_mp4_of_endless_episode_is_subsampled_and_truncated(record):
    out = record("--video a%d:b.mp4 --video-seconds 0.2", length=25, rate=90)
    assert "first 18 steps" in out
    decode = ["-i", "file:a%d:b.mp4", "-f", "rawvideo", "-pix_fmt", "gray", "-"]
    raw = subprocess.check_output([get_ffmpeg_exe(), "-v", "error", *decode])
    frames = np.frombuffer(raw, np.uint8).reshape(6 + 30, HEIGHT, 286 + WIDTH)
    np.testing.assert_allclose(frames[:7, 200, 100], np.arange(0, 190, 30), atol=3)


@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        ("dppo", {"head": "categorical"}),
        ("fqf", {}),
        ("ddpg", {"env_kwargs": {"continuous": True}}),
    ],
)
def test_each_frame_has_its_own_prediction(algo, settings):
    agent = randomize_weights(make_agent(algo=algo, **settings))
    frames, images = render_frames(agent, deterministic=True)
    assert [(frame.step, frame.score) for frame in frames] == [(step, step) for step in range(7)]
    assert [image.max() for image in images] == list(range(0, 70, 10))
    for frame in frames[:-1]:
        expected = agent.return_distribution(np.float32([frame.step]))
        np.testing.assert_array_equal(frame.predicted.values, expected.values)
    assert frames[0].predicted.mean() != frames[1].predicted.mean()
    assert Panel([0], [frames[0].predicted]).draw_frame(0, 0).shape == (HEIGHT, WIDTH, 3)


def test_bars_change_while_axes_stay_fixed():
    panel = Panel([0, 1], [ogive.Distribution([0, 1]), ogive.Distribution([9, 10])])
    first, second = (panel.draw_frame(index, 0) for index in (0, 1))
    bars = [np.flatnonzero((frame[180] == (31, 119, 180)).all(-1)) for frame in (first, second)]
    assert bars[0].max() < WIDTH / 3 and bars[1].min() > WIDTH * 3 / 4
    np.testing.assert_array_equal(first[196:230], second[196:230])
    masses = bin_atoms(ogive.Distribution([-9, 0.25, 2], [0.1, 0.4, 0.5]), np.arange(3.0))
    np.testing.assert_allclose(masses, [0.4, 0.1, 0.5])


def test_atari_video_shows_evaluated_episode_in_color(monkeypatch):
    require_extra("atari")
    seen = []

    def select_action(obs, *_):
        seen.append(obs["observation"][0, -1])
        return PolicyStep(np.array([2 + len(seen) // 2 % 2]))  # up and down, blurred by stickiness

    # The network has no part in this, and would take most of the time.
    monkeypatch.setattr(EpisodeRunner, "_make_selector", lambda *_: select_action)
    monkeypatch.setattr(Predictor, "predict_returns", lambda *_: np.ones((2, 1, 1)))
    agent = make_agent("ALE/Pong-v5", "dqn", sticky_actions=0.5, num_envs=1)
    images, seen = render_frames(agent, seconds=3)[1][20:], seen[20:]
    assert images[0].shape == (210, 160, 3) and np.ptp(images[0][100, 50]) > 50

    def paddle(column):
        return np.average(np.linspace(0, 1, len(column)), weights=column > np.min(column) + 20)

    shown = [paddle(image[35:190, 142, 1]) for image in images]
    assert np.ptp(shown) > 0.1
    np.testing.assert_allclose(shown, [paddle(each[14:76, 74]) for each in seen], atol=0.025)


@pytest.mark.parametrize(
    ("env", "module"), [("MinAtar/Breakout-v1", "minatar"), ("CartPole-v1", "pygame")]
)
def test_other_env_families_render_headless(env, module):
    pytest.importorskip(module)
    image = render_frames(make_agent(env, "dqn"), seconds=0.1)[1][0]
    assert image.dtype == np.uint8 and np.ptp(image) > 100


@pytest.mark.parametrize(
    ("options", "env_kwargs", "message"),
    [
        ("--video a.avi", {}, ".mp4 or .gif"),
        ("--video agent.ogive/a.gif", {}, "Cannot write"),
        ("--video a.gif --video-seconds nan", {}, "at most 600"),
        ("--video a.gif --episodes 0", {}, "episodes must be"),
        ("--video a.gif", {"picture": None}, "render gave NoneType"),
        ("--video a.gif", {"picture": "breaks"}, "the lamp broke"),
        ("--video a.gif --env ogive/Coin-v0", {}, "no 'rgb_array' render mode"),
    ],
)
def test_invalid_option_raises_and_keeps_existing_video(record, options, env_kwargs, message):
    Path("a.gif").write_text("older")
    assert message in record(options, 2, **env_kwargs)
    assert {path.name for path in Path().iterdir()} == {"a.gif", "agent.ogive"}
    assert Path("a.gif").read_text() == "older"


def test_ffmpeg_failing_or_missing_is_reported(record, monkeypatch):
    monkeypatch.setattr(video, "MP4", "-c:v absent -f mp4")
    assert "ffmpeg ended with status" in record("--video a.mp4", 2)
    monkeypatch.setitem(sys.modules, "imageio_ffmpeg", None)
    assert 'pip install ".[video]"' in record("--video a.mp4", 2)
    assert not Path("a.mp4").exists()
