"""Finds the bytes in which Python, NumPy and torch keep the states of their global generators.

Their own functions take up to 100 µs to save and restore a state, which is several steps of a quick
environment. Copying the bytes takes a fraction of one. No library promises its layout, so each function
here accepts only bytes that hold what the public functions report, and raises `UnknownLayout` otherwise.
They all change the generator's state.
"""

import ctypes
import random
import struct
from typing import Any

import numpy as np
import numpy.typing as npt

Memory = npt.NDArray[np.uint8]

_PROBE = 0x5EED_1234_9876_F00D
_WORDS = 624


class UnknownLayout(Exception):
    """A generator's state is not where it is in the releases that are known."""


def _view(owner: object, address: int, size: int) -> Memory:
    buffer: Any = (ctypes.c_uint8 * size).from_address(address)
    buffer.owner = owner
    return np.frombuffer(buffer, np.uint8)


def _body(value: object) -> Memory:
    return _view(value, id(value), type(value).__basicsize__)


def _find(window: Memory, expected: bytes) -> Memory:
    start = window.tobytes().find(expected)
    if start < 0:
        raise UnknownLayout
    return window[start : start + len(expected)]


def of_python(generator: random.Random) -> list[Memory]:
    """The position and the words of its Mersenne Twister. `gauss_next` is not among them."""
    generator.seed(_PROBE)
    *words, position = generator.getstate()[1]
    return [_find(_body(generator), struct.pack(f"i{_WORDS}I", position, *words))]


def of_numpy(generator: np.random.RandomState, bits: np.random.BitGenerator) -> list[Memory]:
    """The words and the position of its Mersenne Twister, and its spare normal draw."""
    if not isinstance(bits, np.random.MT19937):
        raise UnknownLayout
    generator.seed(0)
    generator.standard_normal()
    state: Any = generator.get_state(legacy=False)
    twister = struct.pack(f"{_WORDS}Ii", *state["state"]["key"], state["state"]["pos"])
    return [
        _find(_view(bits, bits.ctypes.state_address, len(twister)), twister),
        _find(_body(generator), struct.pack("id", state["has_gauss"], state["gauss"])),
    ]


def of_torch(torch: Any) -> list[Memory]:
    """The fields of `at::CPUGeneratorImpl`: its Mersenne Twister, and two spare normal draws."""
    generator = torch.default_generator
    address = getattr(generator, "_cdata", None)
    if address is None:
        raise UnknownLayout

    def normal() -> float:
        return float(torch.randn((), dtype=torch.float64, device="cpu"))

    generator.manual_seed(_PROBE)
    normal()
    seed = _find(_view(generator, address, 256), struct.pack("Q", _PROBE))
    fields = struct.Struct(f"Qi?I{_WORDS}I4xf?d?7x")
    memory = _view(generator, seed.ctypes.data, fields.size)
    # The spare draw comes last, so all that lies before it is the generator's too.
    *_, spare, has_spare = fields.unpack(memory.tobytes())
    if not has_spare or spare != normal():
        raise UnknownLayout
    return [memory]
