import dataclasses

import pytest

from ogive.config import resolve as resolving
from ogive.config.algorithms import ALGORITHMS, check_actions
from ogive.config.resolve import resolve_settings
from ogive.core.errors import OgiveError

ATARI = {"discrete", "images", "atari"}


@pytest.mark.parametrize("preset", ["default", "paper"])
@pytest.mark.parametrize("algo", ALGORITHMS)
def test_every_algorithm_resolves_with_every_head(algo, preset):
    assert resolve_settings(algo, {"preset": preset}).head == ALGORITHMS[algo].head
    for actions in ALGORITHMS[algo].family.actions:
        for traits in ((), ("images", "atari"), ("images", "minatar"), ("Swimmer",), ("Ant",)):
            for head in ("scalar", "categorical", "quantile", "implicit", "fqf"):
                settings = resolve_settings(
                    algo, {"preset": preset, "head": head}, {actions, *traits}
                )
                assert (settings.algo, settings.preset, settings.head) == (algo, preset, head)


def test_preset_sections_require_all_tags_and_later_ones_override(monkeypatch):
    preset = {"all": {"seed": 1}, "clipped atari": {"seed": 2}, "fqf-head": {"seed": 3}}
    monkeypatch.setattr(resolving, "_load_preset", lambda name: preset)
    assert resolve_settings("ppo", {}).seed == resolve_settings("a2c", {}, ATARI).seed == 1
    assert resolve_settings("ppo", {}, ATARI).seed == 2
    assert resolve_settings("ppo", {"head": "fqf"}, ATARI).seed == 3
    assert resolve_settings("ppo", {"head": "fqf", "seed": 4}, ATARI).seed == 4


def test_d4pg_episode_risk_uses_quantile_head_unless_support_is_given():
    given = {"risk": "cvar:0.1", "risk_scope": "episode"}
    heads = [
        resolve_settings("d4pg", given | overrides).head
        for overrides in ({}, {"v_min": 0}, {"head": "fqf"})
    ]
    assert heads == ["quantile", "categorical", "fqf"]


@pytest.mark.parametrize(
    ("algo", "given", "is_adaptive"),
    [
        ("dppo", {}, False),
        ("da2c", {}, False),
        ("dppo", {"adaptive_lambda": True}, True),
        ("dppo", {"gae_lambda": 0.9, "adaptive_lambda": True}, True),
        ("dppo", {"preset": "paper"}, False),
        ("dppo", {"risk": "cvar:0.1", "risk_scope": "episode"}, False),
        ("dtrpo", {}, False),
        ("ppo", {}, False),
    ],
)
def test_lambda_is_fixed_unless_adaptive_lambda_is_given(algo, given, is_adaptive):
    assert resolve_settings(algo, given).adaptive_lambda == is_adaptive


@pytest.mark.parametrize(("trait", "actors"), [("mujoco", 0), ("in-jit", 0), ("discrete", 2)])
def test_only_ppo_overlaps_rollouts_by_default(trait, actors):
    algos = ["dppo", "ppo", "dtrpo", "trpo", "da2c", "a2c"]
    overlapping = [
        algo for algo in algos if resolve_settings(algo, {"num_actors": actors}, [trait]).overlap
    ]
    assert overlapping == ["dppo", "ppo"]


def test_paired_setting_overrides_preset_counterpart():
    def resolve_target_update(**given):
        settings = resolve_settings("dqn", {"preset": "paper", **given})
        return settings.polyak, settings.target_update_interval

    assert resolve_target_update(polyak=0.1) == (0.1, 1)
    assert resolve_target_update(polyak=0.1, target_update_interval=5) == (0.1, 5)
    assert resolve_settings("ddpg", {"target_update_interval": 50}).polyak == 1
    assert (
        resolve_settings("dqn", {"preset": "paper", "exploration_fraction": 0.5}).exploration_steps
        is None
    )


@pytest.mark.parametrize(
    ("algo", "given", "message"),
    [
        ("DPPO", {}, "Unknown algorithm 'DPPO'. Did you mean 'dppo'"),
        ("ppo", {"zzz": 1}, "Unknown setting 'zzz'. `ogive config ppo`"),
        ("ppo", {"learning_rte": 1}, "Did you mean 'learning_rate'"),
        ("ppo", {"n_steps": 8}, "rollout_steps .* n_step "),
        ("ddpg", {"tau": 0.1}, "Use polyak"),
        ("ppo", {"buffer_size": 8}, "does not apply to ppo. It is for .*dqn"),
        ("ppo", {"gamma": 1.5}, "gamma cannot be 1.5: .* less than or equal to 1"),
        ("ppo", {"gamma": True}, "gamma cannot be True: it must be a number"),
        ("ppo", {"learning_rate": float("nan")}, "learning_rate cannot be nan"),
        ("ppo", {"num_envs": 0}, "num_envs cannot be 0"),
        ("ppo", {"num_envs": 2.5}, "num_envs cannot be 2.5"),
        ("ppo", {"num_quantiles": 10**9}, "num_quantiles .* 1024"),
        ("ppo", {"hidden_sizes": [64, 10**9]}, "hidden_sizes .* 8192"),
        ("ppo", {"hidden_sizes": [8] * 17}, "hidden_sizes .* 16"),
        ("ppo", {"preset": "best"}, "'default' or 'paper'"),
        ("dqn", {"polyak": "slow"}, "polyak cannot be 'slow'"),
        ("c51", {"v_min": 1, "v_max": 0}, r"v_min \(1\) must be below v_max \(0\)"),
        ("trpo", {"target_kl": None}, "trpo needs a target_kl"),
        ("dppo", {"algo": "ppo", "head": "scalar"}, "are for 'ppo', not dppo"),
    ],
)
def test_invalid_setting_error_names_cause(algo, given, message):
    with pytest.raises(OgiveError, match=message):
        resolve_settings(algo, given)


@pytest.mark.parametrize(("gamma", "decay"), [(0, 0), (0.98, 0.8), (0.995, 0.9), (1, None)])
def test_default_lambda_depends_on_gamma(gamma, decay):
    assert resolve_settings(
        "ppo", {"gamma": gamma, "gae_lambda": None}
    ).trace_decay == pytest.approx(decay)
    assert resolve_settings("ppo", {"gamma": gamma, "gae_lambda": 0}).trace_decay == 0


@pytest.mark.parametrize(("decay", "length"), [(0, 128), (0.9, 128), (0.99, 500), (1, 1024)])
def test_default_rollout_length_depends_on_lambda(decay, length):
    assert (
        resolve_settings("ppo", {"gae_lambda": decay, "rollout_steps": None}).rollout_length
        == length
    )
    assert resolve_settings("ppo", {"gae_lambda": decay, "rollout_steps": 8}).rollout_length == 8


@pytest.mark.parametrize("algo", ["dppo", "dtrpo", "da2c", "d4pg"])
def test_default_preset_has_no_section_for_one_task(algo):
    family = resolve_settings(algo, {}, {"continuous", "mujoco"})
    assert resolve_settings(algo, {}, {"continuous", "mujoco", "Swimmer"}) == family


def test_cross_field_validation_runs_after_preset():
    assert resolve_settings("qrdqn", {"preset": "paper", "num_quantiles": 2}).num_quantiles == 2
    with pytest.raises(OgiveError, match="tail_means needs num_quantiles of 4"):
        resolve_settings("qrdqn", {"preset": "paper", "num_quantiles": 2, "tail_means": True})


def test_unsupported_action_type_error_lists_supporting_algorithms():
    check_actions("fqf", "discrete")
    with pytest.raises(OgiveError, match=r"continuous actions. These can: dppo, .*d4pg") as caught:
        check_actions("fqf", "continuous")
    assert "dqn" not in str(caught.value)


FQF = {
    "image_encoder": "nature",
    "hidden_sizes": (512,),
    "num_quantiles": 32,
    "num_cosines": 64,
    "kappa": 1,
    "learning_rate": 5e-5,
    "adam_epsilon": 3.125e-4,
    "fraction_optimizer": "rmsprop",
    "fraction_learning_rate": 2.5e-9,
    "weight_targets": False,
    "gamma": 0.99,
    "batch_size": 32,
    "train_freq": 4,
    "buffer_size": 10**6,
    "learning_starts": 50_000,
    "n_step": 1,
    "target_update_interval": 10_000,
    "exploration_steps": 10**6,
    "exploration_final_eps": 0.01,
    "eval_epsilon": 0.001,
    "clip_rewards": True,
    "life_loss_ends_return": True,
}
DPPO = {"num_quantiles": 64, "hidden_sizes": (256, 256), "value_target": "one_step", "kappa": 1}
D4PG = {
    "learning_rate": 1e-4,
    "noise_std": 0.3,
    "batch_size": 256,
    "buffer_size": 10**6,
    "n_step": 5,
    "target_update_interval": 100,
    "priority": "sampling",
}


@pytest.mark.parametrize(
    ("algo", "traits", "published"),
    [
        ("fqf", ATARI, FQF),
        ("iqn", ATARI, {"num_quantiles": 64, "num_acting_quantiles": 32, "learning_rate": 5e-5}),
        ("qrdqn", ATARI, {"num_quantiles": 200, "learning_rate": 5e-5, "kappa": 1}),
        ("c51", ATARI, {"num_atoms": 51, "v_min": -10, "v_max": 10, "learning_rate": 2.5e-4}),
        ("dppo", {"continuous", "Hopper"}, DPPO),
        ("dtrpo", {"continuous", "Ant"}, DPPO | {"hidden_sizes": (512, 512)}),
        ("d4pg", {"continuous"}, D4PG),
    ],
)
def test_paper_preset_has_published_values(algo, traits, published):
    settings = resolve_settings(algo, {"preset": "paper"}, traits)
    assert {name: getattr(settings, name) for name in published} == published


@pytest.mark.parametrize(("risk", "quantiles"), [("cvar:0.1", 16), ("cvar:0.01", 100)])
def test_default_quantile_count_resolves_risk_level(risk, quantiles):
    assert resolve_settings("iqn", {"risk": risk}).num_quantiles == quantiles
    assert resolve_settings("iqn", {"risk": risk, "num_quantiles": 8}).num_quantiles == 8


def test_options_reject_field_without_setting():
    @dataclasses.dataclass
    class Options:
        gamma: float = 0.0
        double_q: bool = False  # another family's

    @dataclasses.dataclass
    class RenamedOptions:
        discount: float = 0.0

    settings = resolve_settings("dppo", {"gamma": 0.5})
    assert settings.build_options(Options) == Options(0.5, False)
    with pytest.raises(TypeError, match="discount is not the name of a setting"):
        settings.build_options(RenamedOptions)
