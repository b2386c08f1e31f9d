"""A peer's score with RL Zoo's settings, as a row like those of `benchmarks/scores.py`.

python benchmarks/speed/peer_score.py stable_baselines3.SAC Pendulum-v1 20000 >> FILE
"""

import argparse
from pathlib import Path

from peers import DEFAULT_PEERS_DIRECTORY, peers_python
from timing import Runner


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algo")
    parser.add_argument("env")
    parser.add_argument("steps", type=int)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--episodes", type=int, default=20)
    parser.add_argument(
        "--peers", type=Path, default=DEFAULT_PEERS_DIRECTORY, help="Their environment."
    )
    options = parser.parse_args()
    given = {name: getattr(options, name) for name in ("algo", "env", "steps", "episodes")}
    for seed in options.seeds:
        seeded = given | {"settings": {"seed": seed}}
        runner = Runner(peers_python(options.peers), "run_sb3.py", seeded, threads=1)
        answer = runner.answer()
        runner.close()
        figures = f"{answer['score']:.1f}", f"{answer['seconds'] / 60:.2f}"
        print(options.algo, options.env, seed, options.steps, *figures, sep=",", flush=True)


if __name__ == "__main__":
    main()
