"""A factory of environment batches, from any supported form of the `env` argument."""

import dataclasses
import inspect
import math
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

from ogive.config.env_kwargs import check_kwargs_saved
from ogive.core.errors import OgiveError
from ogive.core.spec import EnvironmentSpec
from ogive.environments.arguments import make_copier
from ogive.environments.atari import FRAME_SKIP, AtariEnvs
from ogive.environments.augmentations import remove_augmentation_wrapper
from ogive.environments.base import Envs
from ogive.environments.cached_env import CachedEnv, close_cached_envs
from ogive.environments.compiled.batch_cache import JaxEnvFactory
from ogive.environments.compiled.env import is_gymnax, is_jittable
from ogive.environments.compiled.from_gymnax import from_gymnax
from ogive.environments.envpool import EnvPoolEnvs, get_pool_traits, is_envpool
from ogive.environments.global_rngs import use_seeded_globals
from ogive.environments.identity import Identity, describe_values, identify_env
from ogive.environments.inspection import infer_env_spec
from ogive.environments.layers import get_unwrapped_envs, is_stock
from ogive.environments.options import EnvOptions
from ogive.environments.parallel import ParallelEnvs
from ogive.environments.registry import find_spec, get_env_family, get_env_traits, get_task_id
from ogive.environments.serial import Placement, SerialEnvs
from ogive.environments.translation import adapt_to_table
from ogive.environments.vector import VectorEnvs
from ogive.environments.wrappers import ResetStickyAction, get_time_limit, wrap_with_horizon

EnvLike = str | Callable[..., gym.Env | VectorEnv] | gym.Env | VectorEnv

MAX_EVAL_ENVS = 10
"""The maximum number of copies that an evaluation steps as one batch."""
MIN_CLONED_EPISODES, MAX_CLONED_ROWS = 4, 256

MAKE_PARAMETERS = {"id", "max_episode_steps", "disable_env_checker"}

_ACTIVE_BATCHES: WeakValueDictionary[int, Envs] = WeakValueDictionary()


class EnvSource:
    """An id, a function or class, an instance, or a vector environment.

    A `wrapper` goes around each single environment that is stepped in this process.
    """

    def __init__(
        self, env: EnvLike | EnvSpec, wrapper: Callable[[gym.Env], gym.Env] | None = None
    ) -> None:
        self._wrapper = wrapper
        env = partial(from_gymnax, env) if is_gymnax(env) else env  # it has no state to share
        self._env = find_spec(env) if isinstance(env, str) else env
        self.id = env if isinstance(env, str) else None
        self.is_instance = isinstance(env, gym.Env | VectorEnv)
        if not (self.is_instance or isinstance(self._env, EnvSpec) or callable(env)):
            raise OgiveError(
                "The environment must be an id, a function that makes one, a gymnasium.Env, a "
                f"VectorEnv or an object with gymnax's interface, not {type(env).__name__}."
            )
        self._spec = self._env if isinstance(self._env, EnvSpec) else None
        self._family = get_env_family(self._spec) if self._spec else ""
        self._vector_size: int | None = None
        self._is_stock: bool | None = None
        self._in_jit, self._pool_traits = False, set[str]()
        self._jax = JaxEnvFactory(self._spec.id if self._spec else None)
        self._cached_env: CachedEnv | None = None
        self.states_time_limit = False
        """Whether the time left can be observed. Known after `infer_spec`."""
        self._seen_spec = _get_spec(env) if isinstance(env, gym.Env | VectorEnv) else None
        self._instances: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self._copier: tuple[dict[str, Any], Callable[[], Any]] | None = None
        self.identity: Identity = {}
        """Known after `infer_spec`."""

    def __reduce__(self) -> tuple[Any, ...]:
        return EnvSource, (self._env,)

    @property
    def traits(self) -> set[str]:
        """What presets may depend on. A function's are known after `infer_spec`."""
        detected = self._pool_traits | ({"in-jit"} if self._in_jit else set())
        if self._spec:
            return detected | get_env_traits(self._spec)
        # Atari that the user made has their own preprocessing, which the presets cannot assume.
        return detected | (
            get_env_traits(self._seen_spec) - {"atari"} if self._seen_spec else set()
        )

    @property
    def fixed_count(self) -> int | None:
        """How many environments there are, where Ogive cannot choose. Known after `infer_spec`."""
        if not self.is_instance:
            return self._vector_size
        return self._env.num_envs if isinstance(self._env, VectorEnv) else 1

    @property
    def seeds_each_episode(self) -> bool:
        """A vector environment or an Atari game is seeded only at first. Known once open."""
        spec = self._spec or self._seen_spec
        return not (self._vector_size or (spec and get_env_family(spec) == "atari"))

    def shares_instance(self, other: "EnvSource") -> bool:
        left, right = (getattr(side._env, "unwrapped", None) for side in (self, other))
        return self.is_instance and left is right

    def select_env_kwargs(self, options: EnvOptions) -> dict[str, Any]:
        """Return `options.env_kwargs`, or none if they are clearly for another environment."""
        if self.id and options.env:
            applies = get_task_id(self.id) == get_task_id(options.env)
        elif callable(self._env) and not self.is_instance:
            applies = bool(inspect.signature(self._env).parameters)
        else:
            applies = not self.is_instance
        return options.env_kwargs if applies else {}

    def infer_spec(self, options: EnvOptions) -> EnvironmentSpec:
        """Return the spec without stepping. A constructed environment is cached for `open_envs`."""
        if options.env_workers and (self.is_instance or self._is_atari(options)):
            raise _make_workers_error()
        if self._is_atari(options):
            assert self._spec
            self.identity = describe_values({"id": self._spec.id, **options.env_kwargs})
            with closing(self.open(1, options)) as envs:
                return envs.env_spec
        env_spec = self._inspect_env(options, _training_placement(1, options), identify=True)
        if options.env_workers or options.num_actors:
            self.close()
        if options.env_workers and self._vector_size:
            raise _make_workers_error()
        return env_spec

    def open(self, num_envs: int, options: EnvOptions) -> Envs:
        """Open `num_envs` environments, or as many as an instance or a vector environment has."""
        placement = _training_placement(num_envs, options)
        return self._open_batch(num_envs, options, placement, workers=num_envs > 1)

    def open_for_evaluation(self, episodes: int, seed: int, options: EnvOptions) -> Envs:
        """Return environments for an evaluation of `episodes` episodes.

        The user's simulator may keep an order of its own, which copies would all repeat. So it is
        constructed once, and runs episodes sequentially unless `clone_env` rules that out.
        """
        count = 1 if self.is_instance else min(episodes, MAX_EVAL_ENVS)
        placement = Placement((seed, 1))
        if self._is_stock is None and not self._is_atari(options):
            self._inspect_env(options, placement)
        if options.copies_differ:
            if self.is_instance or self._vector_size or self._is_atari(options):
                raise _make_workers_error()
            placement = placement._replace(copies=True)
        elif self._is_stock is False or self.is_instance or options.as_given:
            placement = placement._replace(episodes=episodes, lanes=count)
            is_single = self.is_instance or options.as_given or self._wrapper
            # A worker's batch has a fixed row count, which clones would exceed.
            if not (is_single or options.env_workers) and episodes >= MIN_CLONED_EPISODES:
                row_count = math.ceil(episodes / math.ceil(episodes / MAX_CLONED_ROWS))
                placement = placement._replace(clones=row_count - 1)
        num_envs = 1 if placement.episodes else count
        return self._open_batch(num_envs, options, placement, workers=count > 1)

    def open_in_process(self, num_envs: int, options: EnvOptions, placement: Placement) -> Envs:
        """Open the environments in this process."""
        owned = not self.is_instance
        envs: Envs
        with ExitStack() as on_failure:
            instances: list[Any] = [self._make(options, placement, 0, on_failure)]
            _check_unused(instances[0])
            env_spec = infer_env_spec(instances[0], options)
            if isinstance(instances[0], VectorEnv):
                env_class = EnvPoolEnvs if is_envpool(instances[0]) else VectorEnvs
                envs = env_class(instances[0], env_spec, owned=owned)
            elif self._in_jit:
                envs = self._jax.open_envs(
                    instances[0], env_spec, num_envs, placement.lanes, options
                )
            else:
                rows = range(1, num_envs if owned else 1)
                instances += [self._make(options, placement, row, on_failure) for row in rows]
                placement = placement._replace(copies=placement.copies and owned)
                instances = list(map(self._wrapper, instances)) if self._wrapper else instances
                envs = SerialEnvs(instances, env_spec, placement, owned=owned)
            on_failure.pop_all()
        envs.log_info = options.log_info
        # The batch keeps them alive, or a new environment could reuse a registered `id`.
        envs.unwrapped_envs = [core for env in instances for core in get_unwrapped_envs(env)]
        _ACTIVE_BATCHES.update(dict.fromkeys(map(id, envs.unwrapped_envs), envs))
        return envs

    def close(self) -> None:
        """Release what `infer_spec` left open."""
        if self._cached_env:
            self._cached_env.close()
        self._cached_env = None

    def _open_batch(
        self, num_envs: int, options: EnvOptions, placement: Placement, *, workers: bool
    ) -> Envs:
        envs = self._create_batch(num_envs, options, placement, workers=workers)
        envs.truncation_terminates = options.truncation_terminates
        return envs

    def _create_batch(
        self, num_envs: int, options: EnvOptions, placement: Placement, *, workers: bool
    ) -> Envs:
        if self._spec and self._is_atari(options):
            return AtariEnvs(self._spec, num_envs, options)
        if workers and options.env_workers and not self.is_instance:
            if self._is_stock is None:
                self._inspect_env(options, placement)
            if not (self._vector_size or self._in_jit):
                self.close()
                return ParallelEnvs(self, num_envs, options, placement)
        return self.open_in_process(num_envs, options, placement)

    def _is_atari(self, options: EnvOptions) -> bool:
        """Whether this is an Atari id, which Ogive preprocesses itself."""
        kwargs = {**self._spec.kwargs, **options.env_kwargs} if self._spec else {}
        return self._family == "atari" and kwargs.get("obs_type") != "ram"

    def _inspect_env(
        self, options: EnvOptions, placement: Placement, *, identify: bool = False
    ) -> EnvironmentSpec:
        with ExitStack() as on_failure:
            env = self._make(options, placement, 0, on_failure)
            env_spec = infer_env_spec(env, options)
            if identify:
                factory = self._spec.entry_point if self._spec else self._env
                kwargs = (self._spec.kwargs if self._spec else {}) | options.env_kwargs
                self.identity = identify_env(env, None if self.is_instance else factory, kwargs)
            on_failure.pop_all()
        if not self.is_instance:
            self._cached_env = CachedEnv(env, _make_cache_key(options, placement, 0))
        return env_spec

    def _make(
        self, options: EnvOptions, placement: Placement, row: int, on_failure: ExitStack
    ) -> gym.Env | VectorEnv:
        if options.sticky_actions is not None and self._family not in ("atari", "minatar"):
            raise OgiveError(
                "sticky_actions is for Atari and MinAtar games that are given by id. "
                "gymnax's have none."
            )
        if isinstance(self._env, gym.Env | VectorEnv):
            env = self._env
        else:
            cached, self._cached_env = self._cached_env, None
            reused = cached.take_env(_make_cache_key(options, placement, row)) if cached else None
            env = self._build_env(self._env, options, placement, row) if reused is None else reused
            on_failure.callback(env.close)
        self._is_stock, self._seen_spec = is_stock(env), _get_spec(env)
        self._pool_traits = get_pool_traits(env)
        self._vector_size = env.num_envs if isinstance(env, VectorEnv) else None
        self.states_time_limit = bool(isinstance(env, gym.Env) and get_time_limit(env))
        env = env if options.as_given else remove_augmentation_wrapper(env)
        if options.logged and options.logged.columns:
            env = adapt_to_table(env, options.logged)
        env = wrap_with_horizon(env) if options.time_limit == "horizon" else env
        self._in_jit = is_jittable(env) and not self._wrapper
        return env

    def _build_env(
        self,
        make: EnvSpec | Callable[..., Any],
        options: EnvOptions,
        placement: Placement,
        row: int,
    ) -> gym.Env | VectorEnv:
        check_kwargs_saved(options.env_kwargs)
        close_cached_envs()
        entropy = placement.entropy and (*placement.entropy, placement.first_row + row)
        with use_seeded_globals(entropy):
            if isinstance(make, EnvSpec):
                env: Any = self._make_registered(make, options)
            else:
                env = self._make_new(make, options)
        minatar = type(env.unwrapped).__module__.startswith("minatar.")
        return ResetStickyAction(env) if minatar else env

    def _copy_arguments(self, bound: Any, options: EnvOptions) -> Any:
        """Return copies of the factory's `bound` arguments and of `options.env_kwargs`."""
        kwargs, known = options.env_kwargs, self._copier[0] if self._copier else {}
        is_known = known.keys() == kwargs.keys() and all(known[x] is kwargs[x] for x in kwargs)
        if not (self._copier and is_known):
            self._copier = dict(kwargs), make_copier((bound, kwargs))
        return self._copier[1]()

    def _make_registered(self, spec: EnvSpec, options: EnvOptions) -> gym.Env:
        registered, kwargs = self._copy_arguments(spec.kwargs, options)
        # gymnasium.make would deep-copy the registered arguments, but takes these as its own.
        reserved = {name: registered.pop(name) for name in MAKE_PARAMETERS & registered.keys()}
        spec = dataclasses.replace(spec, kwargs=reserved, disable_env_checker=True)
        if self._family == "atari":
            kwargs.setdefault("frameskip", FRAME_SKIP)
        if options.sticky_actions is not None:
            name = "repeat_action_probability" if self._family == "atari" else "sticky_action_prob"
            kwargs[name] = options.sticky_actions
        try:
            # The boundary checks every step by itself, and names the step that failed.
            return gym.make(spec, **registered | kwargs)
        except (TypeError, ImportError, gym.error.Error) as error:
            reason = str(error).split(" was raised from the environment creator")[0]
            raise OgiveError(f"Cannot make {spec.id} with env_kwargs {kwargs}: {reason}") from error

    def _make_new(self, make: Callable[..., Any], options: EnvOptions) -> gym.Env | VectorEnv:
        try:
            inspect.signature(make).bind(**options.env_kwargs)
        except TypeError as error:
            raise OgiveError(
                f"Cannot make the environment with env_kwargs {options.env_kwargs}: {error}."
            ) from None
        bound = make if isinstance(make, partial) else partial(make)
        (args, keywords), kwargs = self._copy_arguments((bound.args, bound.keywords), options)
        env = bound.func(*args, **keywords | kwargs)
        env = from_gymnax(env) if is_gymnax(env) else env
        if not isinstance(env, gym.Env | VectorEnv):
            raise OgiveError(
                f"The environment function returned {type(env).__name__}, not a gymnasium.Env."
            )
        if id(env.unwrapped) in self._instances:
            raise OgiveError(
                "The environment function returned the same object twice, and each call must make "
                "a new one. To use a single environment, pass it instead of a function."
            )
        _check_unused(env)
        self._instances[id(env.unwrapped)] = env.unwrapped
        return env


def _training_placement(num_envs: int, options: EnvOptions) -> Placement:
    """Actors all have the same options, so these cannot seed their constructors apart."""
    actors = options.num_actors > 0
    return Placement(None if actors else (options.seed, 0), copies=actors or num_envs > 1)


def _make_cache_key(options: EnvOptions, placement: Placement, row: int) -> tuple[Any, ...]:
    """Return the cache key: every input that determines the environment."""
    settings = options.env_kwargs, options.sticky_actions, options.time_limit, options.as_given
    columns = options.logged and options.logged.columns
    return placement.entropy, placement.first_row + row, columns, *settings


def _get_spec(env: gym.Env | VectorEnv) -> EnvSpec | None:
    specs = (getattr(core, "spec", None) for core in get_unwrapped_envs(env))
    return next((spec for spec in specs if isinstance(spec, EnvSpec)), None)


def _check_unused(env: gym.Env | VectorEnv) -> None:
    for core in get_unwrapped_envs(env):
        if (envs := _ACTIVE_BATCHES.get(id(core))) and envs.begun and not envs.closed:
            raise OgiveError(
                "Training is stepping this environment, and playing on it now would break the "
                "episode in progress. Give a second one, or wait until `learn` has returned."
            )


def _make_workers_error() -> OgiveError:
    return OgiveError(
        "env_workers needs an id or a function that makes a single environment. An instance "
        "cannot be cloned, and a vector environment or an Atari game steps its own batch. "
        "Leave it at 0."
    )
