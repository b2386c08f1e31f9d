"""Numbered rollouts, and a naive buffer that keeps every transition whole."""

from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from ogive.config.families import OffPolicySettings
from ogive.core.observations import MASK
from ogive.core.spec import EnvironmentSpec
from ogive.core.trajectory import Trajectory
from ogive.replay.buffer import Replay
from ogive.replay.table import ReplayOptions

NUMBERS = EnvironmentSpec(spaces.Box(0, np.inf, ()), spaces.Discrete(2))


def make_replay(env_spec=NUMBERS, streams=1, **settings):
    settings = {"buffer_size": 64, "batch_size": 64, **settings}
    return Replay(
        env_spec,
        OffPolicySettings(algo="dqn", head="scalar", **settings).build_options(ReplayOptions),
        streams,
    )


def episode(rewards, start=0, first=True, terminated=False):
    """Steps whose observations count up from `start`. Rewards are [time] or [time, envs]."""
    reward = np.array(rewards, float).reshape(len(rewards), -1)
    time = np.indices(reward.shape)[0]
    return Trajectory(
        obs={"observation": start + time},
        action=time % 2,
        rewards=reward[..., None],
        next_obs={"observation": start + time + 1},
        terminated=(time == time.max()) & terminated,
        first=(time == 0) & first,
        valid=time >= 0,
    )


def draw(replay, updates=1, beta=1.0):
    return replay.sample_batches(updates, beta, np.random.default_rng(0))


class Row(NamedTuple):
    number: int
    stack: tuple[int, ...]
    next_stack: tuple[int, ...]
    terminated: bool
    first: bool
    valid: bool


class Naive:
    """Plays scripted environments, and works out from plain lists what replay should give.

    Every frame has a number of its own. A step's action and reward follow from its frame's number.
    """

    EVENTS = ("step", "step", "step", "lose a life", "terminate", "truncate", "idle")

    def __init__(self, streams, rows, frames):
        self.streams, self.rows, self.frames = streams, rows, frames
        shape = (frames, 2) if frames else (2,)
        space = spaces.Box(0, 255, shape, np.uint8)
        self.env_spec = EnvironmentSpec(
            space, spaces.Discrete(3), masked=True, stacked_frames=frames
        )
        self._numbers = 0
        self._stacks = [None] * streams
        self._ended = [True] * streams
        self._seen = [[] for _ in range(streams)]
        self._steps = [{} for _ in range(streams)]

    def replay(self, **settings):
        shape = {"streams": self.streams, "buffer_size": self.rows * self.streams}
        return make_replay(self.env_spec, **shape | settings)

    def play(self, events, first_stream=0):
        """The rollout for [time][envs] events."""
        rows = [[self._act(first_stream + env, e) for env, e in enumerate(row)] for row in events]
        number, stack, next_stack, terminated, first, valid = (
            np.array([[getattr(cell, name) for cell in row] for row in rows])
            for name in Row._fields
        )
        obs, next_obs = self._encode(stack), self._encode(next_stack)
        return Trajectory(
            obs, number % 3, number[..., None] / 4, next_obs, terminated, first, valid
        )

    def expected(self, n_step, gamma):
        """For each stack that can be drawn: its action, reward, discount and next stack."""
        found = {}
        for seen, steps in zip(self._seen, self._steps, strict=True):
            kept = {0, *seen[-self.rows :]}
            for start in steps.values():
                if kept.issuperset(start.stack):
                    window = [start]
                    while len(window) < n_step and not window[-1].terminated:
                        if window[-1].next_stack not in steps:
                            break
                        window.append(steps[window[-1].next_stack])
                    reward = sum(gamma**k * step.number / 4 for k, step in enumerate(window))
                    discount = 0.0 if window[-1].terminated else gamma ** len(window)
                    found[start.stack] = (start.number % 3, reward, discount, window[-1].next_stack)
        return found

    def drawn(self, replay):
        """What many draws give, in the form of `expected`."""
        if not len(replay):
            return {}
        batch, _ = draw(replay, updates=len(replay) // 3 + 1)
        outcomes = [field.ravel().tolist() for field in batch[1:4]]
        pairs = set(
            zip(self._decode(batch.obs), *outcomes, self._decode(batch.next_obs), strict=True)
        )
        found = {stack: tuple(outcome) for stack, *outcome in pairs}
        assert len(found) == len(pairs)
        return found

    def _act(self, stream, event):
        first, self._ended[stream] = self._ended[stream], event in ("terminate", "truncate")
        blank = (0,) * max(self.frames, 1)
        if first:
            self._stacks[stream] = None
        if event == "idle":
            return Row(0, blank, blank, True, first, False)
        stack = self._stacks[stream] or self._push(stream, blank)
        self._stacks[stream] = after = self._push(stream, stack)
        row = Row(stack[-1], stack, after, event in ("terminate", "lose a life"), first, True)
        self._steps[stream][stack] = row
        return row

    def _push(self, stream, stack):
        self._numbers += 1
        self._seen[stream].append(self._numbers)
        return (*stack[1:], self._numbers)

    def _encode(self, stacks):
        pixels = np.stack(np.divmod(stacks, 256), axis=-1).astype(np.uint8)
        mask = stacks[..., -1:] % 3 != np.arange(3)
        return {"observation": pixels if self.frames else pixels[..., 0, :], MASK: mask}

    def _decode(self, obs):
        stacks = (obs["observation"] @ np.array([256, 1])).reshape(-1, max(self.frames, 1))
        assert (obs[MASK].reshape(-1, 3) == self._encode(stacks)[MASK]).all()
        return map(tuple, stacks.tolist())
