"""Gives each environment its own states of the global generators of Python, NumPy and torch.

An environment then draws what it would in a process of its own, whichever others share its worker.
Torch counts only once something else has imported it.
"""

import os
import pickle
import random
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from hashlib import blake2b
from typing import Any, NamedTuple

import numpy as np

from .._native import StateSwitch
from . import generator_memory
from .generator_memory import Memory, UnknownLayout


class _Generator(NamedTuple):
    """How one library's global generator is seeded, saved and restored."""

    name: str
    seed: Callable[[int], object]
    """Seeds the generator from 64 bits."""
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]
    find_memory: Callable[[], list[Memory]]
    fingerprint: Callable[[], object]
    """A value that is equal for equal states."""
    spare: tuple[object, str] | None = None
    """An object and its attribute that hold a part of the state outside that memory."""


def _python() -> _Generator:
    find = partial(generator_memory.of_python, random._inst)
    spare = random._inst, "gauss_next"
    return _Generator("random", random.seed, random.getstate, random.setstate, find, random.getstate, spare)


def _numpy() -> _Generator:
    generator, bits = np.random.mtrand._rand, np.random.get_bit_generator()  # type: ignore[attr-defined]
    get_state = partial(np.random.get_state, legacy=False)
    return _Generator(
        "numpy",
        lambda seed: np.random.seed(divmod(seed, 1 << 32)),
        get_state,
        np.random.set_state,
        partial(generator_memory.of_numpy, generator, bits),
        lambda: pickle.dumps(get_state()),
    )


def _torch() -> _Generator | None:
    torch = sys.modules.get("torch")
    if torch is None:
        return None
    return _Generator(
        "torch",
        torch.default_generator.manual_seed,
        torch.get_rng_state,
        torch.set_rng_state,
        partial(generator_memory.of_torch, torch),
        lambda: torch.get_rng_state().numpy().tobytes(),
    )


def _mix(*parts: object) -> int:
    return int.from_bytes(blake2b(repr(parts).encode(), digest_size=8).digest())


class Origin(NamedTuple):
    """What environments' generators start from, before a reset brings a seed."""

    keys: dict[str, int]
    """A key for each generator, by its name. A generator with no key starts at random."""
    pool: int = 0
    """Tells apart the pools that a program has made from the same keys."""

    @classmethod
    def of_seed(cls, seed: int) -> "Origin":
        return cls(dict.fromkeys(["random", "numpy", "torch"], seed))

    @classmethod
    def of_this_process(cls, pool: int) -> "Origin":
        """Follows the generators that a forked process inherits, and draws nothing from them."""
        inherited = filter(None, [_numpy(), _torch()])
        return cls({generator.name: _mix(generator.fingerprint()) for generator in inherited}, pool)


class GlobalGenerators:
    """A worker's generators. Call `switch(env)` before any code of that environment runs."""

    def __init__(self) -> None:
        self.states = StateSwitch()
        self.switch = self.states.switch
        self._generators: list[_Generator] = []
        self._seeds: dict[int, int | None] = {}
        self._builds = Counter[int]()
        self._has_torch = False
        self.are_gpus_seeded = False
        """The GPUs' generators belong to the whole worker. Clear this to have the next seed reach them."""
        self._add(_python())
        self._add(_numpy())
        self.notice_torch()

    def _add(self, generator: _Generator) -> None:
        state = generator.get_state()
        try:
            memories = generator.find_memory()
            for memory in memories:
                self.states.add_memory(memory)
            # The libraries' own functions would double the time that a quick environment takes to build.
            generator = generator._replace(fingerprint=lambda: [memory.tobytes() for memory in memories])
            if generator.spare:
                self.states.add_property(
                    partial(getattr, *generator.spare), partial(setattr, *generator.spare)
                )
        except UnknownLayout:
            self.states.add_property(generator.get_state, generator.set_state)
        generator.set_state(state)
        self._generators.append(generator)

    def _seed(self, generator: _Generator, seed: int) -> None:
        if generator.name == "torch" and not self.are_gpus_seeded:
            # This takes a hundred times as long, even with no GPU.
            sys.modules["torch"].manual_seed(seed)
            self.are_gpus_seeded = True
        generator.seed(seed)

    def notice_torch(self) -> None:
        """Takes in torch's generator, if an environment has just imported torch."""
        if self._has_torch or not (generator := _torch()):
            return
        self._has_torch, importer = True, self.states.current
        self._add(generator)
        if importer is None:
            return
        for env, seed in self._seeds.items():
            self.switch(env)
            if seed is not None:
                self._seed(generator, _mix(generator.name, seed))
            elif env != importer:
                generator.seed(_mix(os.urandom(16)))
        self.switch(importer)

    @contextmanager
    def building(self, env: int, origin: Origin) -> Iterator[None]:
        """Starts the generators of `env`, whose constructor runs inside."""
        self.notice_torch()
        self.switch(env)
        self._seeds[env] = None
        # A constructor that is tried again must not fail again by the same draws.
        self._builds[env] += 1
        started = []
        for generator in self._generators:
            key = origin.keys.get(generator.name, os.urandom(16))
            seed = _mix(generator.name, key, env, self._builds[env])
            self._seed(generator, seed)
            started.append((generator, seed, generator.fingerprint()))
        yield
        for generator, seed, fingerprint in started:
            # Two pools must not play the same episodes, but a constructor's own seeding stands.
            if generator.fingerprint() == fingerprint:
                generator.seed(_mix(seed, origin.pool))
        self.notice_torch()

    def seed(self, env: int, seed: int) -> None:
        """Seeds the generators of `env`. Their streams are not those that `seed` itself would give."""
        self.switch(env)
        self._seeds[env] = seed
        for generator in self._generators:
            self._seed(generator, _mix(generator.name, seed))
