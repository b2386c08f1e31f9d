import sys

import cloudpickle
import gymnasium as gym
import pytest
from extras import skip_without
from gymnasium.vector import SyncVectorEnv
from odd_envs import Counter, make_env_options, open_envs, step_with_zero_actions

from ogive.core.errors import OgiveError, validate_integer
from ogive.environments.source import EnvSource


@pytest.mark.parametrize(
    ("env", "traits", "shape"),
    [
        ("CartPole-v1", {"CartPole"}, (4,)),
        ("Swimmer-v5", {"mujoco", "Swimmer"}, (8,)),
        ("MinAtar/Breakout-v1", {"minatar", "Breakout"}, (10, 10, 4)),
        pytest.param("ALE/Pong-v5", {"atari", "Pong"}, (4, 84, 84), marks=skip_without("atari")),
        (lambda: Counter(), set(), (1,)),
    ],
)
def test_pickled_source_keeps_traits(env, traits, shape):
    source = cloudpickle.loads(cloudpickle.dumps(EnvSource(env)))
    assert source.traits == traits
    assert source.infer_spec(make_env_options()).observation_space.shape == shape


def test_instance_fixes_env_count_and_stays_open():
    single, vector = Counter(), SyncVectorEnv([Counter] * 3)
    for env, count in ((single, 1), (vector, 3)):
        envs = open_envs(env, 8)
        envs.close()
        assert envs.num_envs == EnvSource(env).fixed_count == count
        assert not env.closed


def test_owned_environments_are_closed():
    instances = [Counter(), Counter()]
    remaining = iter(instances)
    open_envs(lambda: next(remaining), 2).close()
    assert all(env.closed for env in instances)


def test_env_kwargs_are_passed_to_class():
    envs = open_envs(Counter, env_kwargs={"length": 1})
    envs.reset(0)
    assert step_with_zero_actions(envs).ended.all()


def test_factory_must_return_new_instance():
    env = Counter()
    for make in (lambda: env, lambda: gym.Wrapper(env)):
        with pytest.raises(OgiveError, match="each call must make a new one"):
            open_envs(make, 4)


def test_module_in_working_directory_registers_id(tmp_path, monkeypatch):
    (tmp_path / "my_plant.py").write_text(
        "import gymnasium\ngymnasium.register('Plant-v0', 'odd_envs:Counter')\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert open_envs("my_plant:Plant-v0", 2).reset(0)["observation"].tolist() == [[0], [0]]
    del gym.registry["Plant-v0"], sys.modules["my_plant"]


@pytest.mark.parametrize(
    ("env", "overrides", "message"),
    [
        ("cartpole", {}, "Unknown environment 'cartpole'. Did you mean CartPole-v1"),
        pytest.param("ALE/Pongg-v5", {}, "Did you mean ALE/Pong-v5", marks=skip_without("atari")),
        ("Zzzzqq-v0", {}, "Unknown environment 'Zzzzqq-v0'. Give one of your own as module:Id"),
        ("Hopper-v2", {}, "no longer ships Hopper-v2. Use Hopper-v5"),
        ("Walker2d-v3", {}, "no longer ships Walker2d-v3. Use Walker2d-v5"),
        ("no_such_module:Plant-v0", {}, "Cannot import 'no_such_module'"),
        (3, {}, "must be an id, .* not int"),
        (lambda: None, {}, "returned NoneType"),
        (gym.Env, {}, "needs a Gymnasium space as its observation_space"),
        ("CartPole-v1", {"env_kwargs": {"wind": 1}}, "Cannot make CartPole-v1 .* argument 'wind'"),
        (Counter, {"env_kwargs": {"wind": 1}}, "Cannot make .* argument 'wind'"),
        ("CartPole-v1", {"sticky_actions": 0.1}, "for Atari and MinAtar"),
        pytest.param(
            "ALE/Pong-v5",
            {"env_kwargs": {"episodic_life": True}},
            "not 'episodic_life'",
            marks=skip_without("atari"),
        ),
        pytest.param(
            "ALE/Pong-v5",
            {"env_kwargs": {"frameskip": 0}},
            "frameskip must be positive",
            marks=skip_without("atari"),
        ),
        pytest.param(
            "ALE/Pong-v5", {"time_limit": "horizon"}, "no horizon", marks=skip_without("atari")
        ),
    ],
)
def test_invalid_source_error_names_cause(env, overrides, message):
    with pytest.raises(OgiveError, match=message):
        open_envs(env, **overrides)


@pytest.mark.parametrize(
    ("env", "module", "extra"),
    [
        ("Hopper-v5", "mujoco", "mujoco"),
        ("LunarLander-v3", "Box2D", "box2d"),
        ("ALE/Pong-v5", "ale_py", "atari"),
        ("PongNoFrameskip-v4", "ale_py", "atari"),
        ("MinAtar/Breakout-v1", "minatar.gym", "minatar"),
    ],
)
def test_missing_extra_error_gives_install_command(env, module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    if extra in ("atari", "minatar"):
        monkeypatch.delitem(gym.registry, env, raising=False)
    with pytest.raises(OgiveError, match=rf'{env} needs .*pip install "\.\[{extra}\]"'):
        EnvSource(env)


def test_integer_validation_preserves_value():
    assert [repr(validate_integer("n", n, 1)) for n in (1e6, 2**53 + 1)] == [
        "1000000",
        str(2**53 + 1),
    ]


@pytest.mark.parametrize("value", [0, 1.5, True, "3", None, float("inf"), float("nan")])
def test_integer_validation_rejects_invalid_values(value):
    with pytest.raises(OgiveError, match="steps must be a whole number, 1 or more"):
        validate_integer("steps", value, 1)


def test_unprefixed_atari_id_error_names_extra_and_python(monkeypatch):
    monkeypatch.setitem(sys.modules, "ale_py", None)
    monkeypatch.delitem(gym.registry, "Pong-v4", raising=False)
    with pytest.raises(OgiveError, match=r"'Pong-v4'.*'atari' extra") as caught:
        EnvSource("Pong-v4")
    assert ("Python 3.14" in str(caught.value)) == (sys.version_info >= (3, 15))
