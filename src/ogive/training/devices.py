"""Device placement of the learner. Action selection always runs on the CPU."""

import os
from collections.abc import Callable
from functools import cache
from typing import Any

import jax

from ogive.core.errors import OgiveError, make_missing_extra_error
from ogive.networks.compilation import jit


def select_learner_device(device: str) -> Any:
    if device != "cpu" and (gpu_devices := list_gpu_devices()):
        return gpu_devices[0]
    if device == "gpu":
        hint = make_missing_extra_error("cuda", "An NVIDIA card")
        raise OgiveError(f"device is 'gpu', and JAX finds none. Set it to auto or cpu. {hint}")
    return get_cpu_device()


def move_to_cpu[T](tree: T) -> T:
    """Copy `tree` to the CPU. A compiled call runs on the device that holds its weights."""
    return jax.device_put(tree, get_cpu_device())


@cache
def make_device_transfer[T](device: Any) -> Callable[[T], T]:
    """Return a transfer to `device`, several times faster than `device_put` for small arrays."""
    return jit(lambda tree: tree, out_shardings=jax.device_put(0, device).sharding)


@cache
def get_cpu_device() -> Any:
    check_platforms()
    try:
        return _get_local_devices("cpu")[0]
    except RuntimeError as error:
        raise OgiveError(
            f"JAX cannot start: {error} To use only the CPU, set JAX_PLATFORMS=cpu."
        ) from None


def check_platforms() -> None:
    platforms = jax.config.values["jax_platforms"]
    if platforms and "cpu" not in platforms.split(","):
        raise OgiveError(
            f"JAX_PLATFORMS={platforms} hides the CPU, where Ogive acts even when it learns on a "
            f"GPU. Unset it, or set JAX_PLATFORMS={platforms},cpu."
        )


def list_gpu_devices() -> list[Any]:
    check_platforms()
    try:
        return _get_local_devices("gpu")
    except RuntimeError:
        return []


def _get_local_devices(backend: str) -> list[Any]:
    # JAX reads this at the first device query. By default it preallocates 75% of GPU memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return jax.local_devices(backend=backend)
