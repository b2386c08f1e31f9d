"""Parsing and validation of sweep files."""

from pathlib import Path

import pytest

from ogive import OgiveError
from ogive.experiments.sweeps.file import read_sweep

DEFAULT_KEYS = {
    "algos": "[dqn]",
    "envs": "[CartPole-v1]",
    "seeds": "[0]",
    "steps": "100",
    "out": "out",
}


@pytest.fixture
def read_jobs(tmp_path, monkeypatch):
    def read_jobs(**keys):
        lines = [f"{key}: {value}\n" for key, value in (DEFAULT_KEYS | keys).items()]
        Path("sweep.yaml").write_text("".join(lines), encoding="utf-8")
        return read_sweep(Path("sweep.yaml")).jobs

    monkeypatch.chdir(tmp_path)
    return read_jobs


def test_jobs_are_ordered_by_seed_with_distinct_directories(read_jobs):
    jobs = read_jobs(algos="[dqn, c51]", envs="[ALE/Pong-v5, 'my.sim:Plant-v0']", seeds="[7, 3]")
    assert [job.directory.as_posix() for job in jobs[:5]] == [
        "out/ALE-Pong-v5/dqn/default/seed-7",
        "out/ALE-Pong-v5/c51/default/seed-7",
        "out/my.sim-Plant-v0/dqn/default/seed-7",
        "out/my.sim-Plant-v0/c51/default/seed-7",
        "out/ALE-Pong-v5/dqn/default/seed-3",
    ]
    assert len(jobs) == 8 and jobs[0].run_settings == {"seed": 7, "total_steps": 100}


def test_variants_and_grid_override_shared_settings(read_jobs):
    keys = {
        "settings": "{gamma: 0.5, n_step: 9, env_kwargs: {a: 1, b: 1}}",
        "variants": "{default: , paper: {preset: paper, gamma: 0.7, env_kwargs: {b: 2}}}",
    }
    jobs = read_jobs(grid="{n_step: [1, 3], hidden_sizes: [[8, 8]]}", **keys)
    points = ["hidden_sizes=[8,8],n_step=1", "hidden_sizes=[8,8],n_step=3"]
    assert [job.variant for job in jobs] == points + [f"paper,{point}" for point in points]
    assert jobs[0].settings["gamma"] == 0.5
    assert jobs[3].settings == {
        **{"preset": "paper", "gamma": 0.7, "n_step": 3, "hidden_sizes": [8, 8]},
        "env_kwargs": {"a": 1, "b": 2},
    }
    assert read_jobs(grid="{hidden_sizes: [[8, 8]], n_step: [1, 3]}", **keys) == jobs


def test_encodings_and_shorthand_lists_are_accepted(read_jobs):
    expected = read_jobs(algos="[dqn, c51]", seeds="[0, 1]", steps="1000000")
    text = "algos: dqn, c51\nenvs: CartPole-v1\nseeds: 0, 1\nsteps: 1e6\nout: out/\nvariants:\n"
    for encoding in ("utf-8-sig", "utf-16"):
        Path("sweep.yaml").write_text(text, encoding=encoding, newline="\r\n")
        assert read_sweep(Path("sweep.yaml")).jobs == expected


@pytest.mark.parametrize("name", ["../../up", "..", "/etc", "a\\b: c?", "é" * 300])
def test_any_variant_name_maps_to_one_directory_inside_out(read_jobs, name):
    (job,) = read_jobs(variants=f"{{'{name}': }}")
    job.directory.mkdir(parents=True)
    assert job.variant == name
    assert job.directory.resolve().parents[1] == Path("out/CartPole-v1/dqn").resolve()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"seed": "1"}, "Did you mean 'seeds'"),
        ({"gamma": "0.9"}, "go under `settings`"),
        ({"out": "", "envs": "[]"}, "Add envs, out"),
        ({"out": "out\nsteps: 5"}, "'steps' is given twice"),
        ({"out": "sweep.yaml/runs"}, "not a writable directory"),
        ({"out": "x" * 300}, "out cannot be"),
        ({"out": "010"}, "quotes"),
        ({"out": r"runs\first"}, "backslash"),
        ({"algos": "[dpo]"}, "Did you mean 'dppo'"),
        ({"algos": "[[dqn]]"}, "algos cannot hold ['dqn']: it should be a valid string"),
        ({"seeds": "3"}, "a count or one seed"),
        ({"seeds": "1e3"}, "For the one seed, write [1000]"),
        ({"seeds": "[1, 2, 1]"}, "seeds cannot be [1, 2, 1]: it has 1 twice"),
        ({"seeds": "[0, -1]"}, "seeds cannot hold -1: it should be greater than or equal to 0"),
        ({"seeds": "[0, 5e9]"}, "less than 4294967296"),
        ({"seeds": "0-4"}, "must be a number. An example is `seeds: [0, 1, 2]`"),
        ({"steps": "1,000"}, "steps cannot be '1,000': it must be a number"),
        ({"steps": "[1, 2]"}, "steps cannot be [1, 2]"),
        ({"settings": "{seed: 1}"}, "the key `seeds`"),
        ({"variants": "[paper]"}, "name: {setting: value}"),
        ({"variants": "{a: paper}"}, "variants cannot hold 'paper'"),
        ({"variants": "{off: {}}"}, "quotes"),
        ({"variants": "{a/b: , A b: }"}, "would share the directory"),
        ({"envs": "[a/B-v0, a-B-v0]"}, "would share the directory"),
        ({"variants": "{a: {gamma: 1}}", "grid": "{gamma: [0]}"}, "both set gamma"),
        ({"grid": "{gamma: []}"}, "no values"),
        ({"grid": "{gamma: [0.9, 0.90]}"}, "twice"),
        ({"grid": {f"key{i}": list(range(10)) for i in range(100)}}, "1,000 combinations"),
        ({"grid": {"n_step": list(range(101))}, "seeds": list(range(100))}, "10,000 runs"),
    ],
)
def test_invalid_file_error_names_the_cause(read_jobs, keys, message):
    with pytest.raises(OgiveError, match=r"^sweep\.yaml") as error:
        read_jobs(**keys)
    assert message in str(error.value)
