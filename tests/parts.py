"""Model and learner factories, for tests that have no environment."""

from gymnasium.spaces import Box

from ogive.builders.registry import make_builder
from ogive.core.spec import EnvironmentSpec

BOX = Box(-1, 1, (1,))


def make_model(env_spec, settings):
    return make_builder(settings, env_spec).build_model()


def make_learner(settings):
    return make_builder(settings, EnvironmentSpec(BOX, BOX)).build_learner()
