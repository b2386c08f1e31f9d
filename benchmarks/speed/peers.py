"""The peers' own environment, which is built once."""

import subprocess
import venv
from pathlib import Path

DEFAULT_PEERS_DIRECTORY = Path(__file__).parents[2] / ".peers"
TORCH = "torch==2.13.0"
LIBRARIES = [
    *("stable-baselines3==2.9.2", "sb3-contrib==2.9.2", "rl-zoo3==2.9.2"),
    *("sbx-rl==0.28.0", "tianshou==2.1.0", "rejax==0.1.3", "gymnax==0.0.9"),
    *("gymnasium[mujoco]", "ufal-pybox2d", "pygame-ce", "ale-py", "opencv-python-headless"),
]


def peers_python(directory: Path) -> str:
    python, installed = directory / "bin" / "python", directory / "installed"
    if not installed.exists():
        venv.create(directory, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", TORCH, *LIBRARIES], check=True)
        installed.touch()
    return str(python)
