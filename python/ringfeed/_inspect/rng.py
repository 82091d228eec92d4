"""Saving, restoring and seeding the random generators of Python, NumPy and torch."""

import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from hashlib import blake2b
from typing import Any

import numpy as np

from .._backend import backend

States = dict[str, Any]

GLOBAL: dict[str, Any] = {"random": random, "numpy": np.random, **backend.GENERATORS}
_TYPES = (random.Random, np.random.RandomState, np.random.Generator, *backend.GENERATOR_TYPES)
_ODD = 0x9E3779B97F4A7C15F39CC0605CEDC835
_TORCH = GLOBAL.get("torch")
GLOBAL_IDS = frozenset(map(id, [random.seed.__self__, np.random.random.__self__, _TORCH]))  # type: ignore[attr-defined]
"""The ids of the objects behind the global generators."""


def is_generator(value: Any) -> bool:
    return issubclass(type(value), _TYPES) and not isinstance(value, random.SystemRandom)


def capture(generators: Mapping[str, Any] = GLOBAL) -> States:
    """The generators' states, as lists, dicts, numbers and strings."""
    return {name: _state(generator) for name, generator in generators.items()}


def _state(generator: Any) -> Any:
    if isinstance(generator, backend.GENERATOR_TYPES):
        return generator.get_state().numpy().tobytes().hex()  # type: ignore[attr-defined]
    if isinstance(generator, np.random.Generator):
        return _plain(generator.bit_generator.state)
    if hasattr(generator, "getstate"):
        version, words, spare = generator.getstate()
        return [version, list(words), spare]
    return _plain(generator.get_state(legacy=False))


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _plain(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def restore(states: States, generators: Mapping[str, Any] = GLOBAL) -> None:
    for name in states.keys() & generators.keys():
        generator, state = generators[name], states[name]
        if isinstance(state, str) and backend.wrap:
            generator.set_state(backend.wrap(np.frombuffer(bytearray.fromhex(state), np.uint8)))
        elif isinstance(state, list):
            generator.setstate((state[0], tuple(state[1]), state[2]))
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = state
        else:
            generator.set_state(state)


def rewinder(kept: Mapping[str, Any]) -> Callable[[], None]:
    """A function that puts the global generators, and those in `kept`, back to where they are now."""
    python, numpy, own = random.getstate(), np.random.get_state(legacy=False), capture(kept)
    torch = None if _TORCH is None else _TORCH.get_state()

    def rewind() -> None:
        random.setstate(python)
        np.random.set_state(numpy)
        restore(own, kept)
        if _TORCH is not None:
            _TORCH.set_state(torch)

    return rewind


@contextmanager
def unobserved() -> Iterator[None]:
    """Puts the global generators back afterwards."""
    rewind = rewinder({})
    try:
        yield
    finally:
        rewind()


@contextmanager
def borrowed(states: States) -> Iterator[None]:
    """Sets the global generators to `states` for a while. Those that are there already keep their draws."""
    live = capture()
    restore(states)
    try:
        yield
    finally:
        restore({name: state for name, state in live.items() if states.get(name, state) != state})


def mix(*parts: object) -> int:
    """A 63-bit seed that is the same in every process and version."""
    return int.from_bytes(blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def seeder(generator: Any) -> Callable[[int], object]:
    """A function that seeds `generator` from 63 bits. It leaves out torch's devices, which are slow."""
    if isinstance(generator, backend.GENERATOR_TYPES):
        return generator.manual_seed  # type: ignore[attr-defined, no-any-return]
    if generator is random or isinstance(generator, random.Random):
        return generator.seed
    if isinstance(generator, np.random.Generator):
        return partial(_seed_bits, generator.bit_generator)
    bits = getattr(generator, "_bit_generator", None)
    if bits is None or type(bits) is np.random.MT19937:
        # NumPy and torch would give one and the same stream for the same 32 bits.
        return lambda seed: generator.seed(seed >> 31)
    return partial(_seed_bits, bits)


def _seed_bits(bits: Any, seed: int) -> None:
    if type(bits) is not np.random.PCG64:
        bits.state = type(bits)(seed).state
        return
    # NumPy's own seeding takes ten times as long, and a data set may have thousands of generators.
    words: Any = {"state": seed * _ODD % (1 << 128), "inc": _ODD}
    bits.state = {"bit_generator": "PCG64", "state": words, "has_uint32": 0, "uinteger": 0}


def seed_round(states: States, number: int) -> None:
    """Seeds each global generator from its own earlier state, so that those that were equal stay so."""
    random.seed(mix(states["random"], number))
    np.random.seed(mix(states["numpy"], number) >> 31)
    if _TORCH is not None:
        _TORCH.manual_seed(mix(states["torch"], number))
