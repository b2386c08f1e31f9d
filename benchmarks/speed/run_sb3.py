"""Time or score Stable-Baselines3, sb3-contrib or SBX."""

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import yaml
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from timing import finish_at, predicting, report, serve, specification


def from_the_zoo(library: str, name: str, env: str) -> dict[str, Any]:
    """Read as a file, since importing RL Zoo would add to the peer's start-up."""
    file = Path(find_spec("rl_zoo3").origin).parent / "hyperparams" / f"{name.lower()}.yml"
    settings = yaml.safe_load(file.read_text())[env.replace("-v5", "-v4")]
    del settings["policy"]
    for key, value in settings.items():
        if isinstance(value, str) and value.startswith("lin_"):
            settings[key] = LinearSchedule(float(value.removeprefix("lin_")), 0, 1)
    if "policy_kwargs" in settings:  # the Zoo writes them as Python
        jax = library == "sbx"
        relu = import_module("flax.linen").relu if jax else import_module("torch.nn").ReLU
        names = {"nn": SimpleNamespace(ReLU=relu)}
        settings["policy_kwargs"] = eval(settings["policy_kwargs"], names)
    return settings


def built(library: str, name: str, task: str, settings: dict[str, Any]) -> Any:
    if atari := task.startswith("ALE/"):
        import_module("ale_py")
        env = VecFrameStack(make_atari_env(task, env_kwargs={"frameskip": 1}), 4)
    else:
        env = make_vec_env(task, settings.pop("n_envs", 1))
    if settings.pop("normalize", False):
        env = VecNormalize(env, gamma=settings.get("gamma", 0.99))
    if deviation := settings.pop("noise_std", 0):
        ones = env.action_space.high
        settings["action_noise"] = NormalActionNoise(0 * ones, deviation * ones)
    algorithm = getattr(import_module(library), name)
    policy = settings.pop("policy", "CnnPolicy" if atari else "MlpPolicy")
    return algorithm(policy, env, device="cpu", **settings)


def going_on(step: dict[str, Any], _: Any) -> bool:
    if any(step["dones"]):
        finish_at([episode["r"] for episode in model.ep_info_buffer], model.num_timesteps)
    return True


given = specification()
where = (*given["algo"].split("."), given["env"])
if "score" in given:
    recommended = from_the_zoo(*where) | given["settings"]
    budget = int(recommended.pop("n_timesteps"))
    model = built(*where, recommended)
    model.learn(budget, going_on)
elif "episodes" in given:
    recommended = from_the_zoo(*where) | given["settings"]
    del recommended["n_timesteps"]
    model = built(*where, recommended).learn(given["steps"])
    fresh = make_vec_env(given["env"], seed=1000 + model.seed)
    report(score=float(evaluate_policy(model, fresh, given["episodes"])[0]))
else:
    model = built(*where, given["settings"])
    if given["predict"]:
        serve(predicting(model, model.env.reset()[0]))
    else:
        serve(lambda steps: model.learn(steps, reset_num_timesteps=False).num_timesteps)
