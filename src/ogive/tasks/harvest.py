"""A multi-step task whose return has a known continuous distribution."""

from gymnasium import spaces

from ogive.tasks.base import Task

DAYS = 5


class Harvest(Task):
    """Each of five days pays a uniform sample from [0, 1]. Action 1 costs 1 and gains nothing."""

    def __init__(self) -> None:
        self.observation_space, self.action_space = spaces.Discrete(DAYS + 1), spaces.Discrete(2)

    def apply_action(self, action: int) -> tuple[float, bool]:
        return self.np_random.random() - action, self.time == DAYS - 1
