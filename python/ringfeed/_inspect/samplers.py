"""What the loader reads from a sampler and those inside it: epochs, generators, states and shares."""

import pickle
from collections.abc import Mapping
from typing import Any, Self

from .._backend import backend
from . import rng
from .rng import States

# Lightning's wrapper has its sampler in a data set.
_INNER_SAMPLERS = ("batch_sampler", "sampler", "dataset._sampler")


def is_stateful(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


class Samplers:
    """A sampler, those that it wraps, and the generators that they and the loader own."""

    def __init__(self, sampler: Any, generator: Any = None, inner: tuple[str, ...] = _INNER_SAMPLERS) -> None:
        self.sampler, self._generator, self._inner = sampler, generator, inner

    @classmethod
    def of_dataset(cls, dataset: Any) -> Self:
        """A data set and those that it wraps, for their epoch."""
        return cls(dataset, None, ("dataset",))

    def chain(self) -> dict[str, Any]:
        """The samplers by their paths, outermost first."""
        chain = [("sampler", self.sampler)]
        for path, outer in chain:
            for name in self._inner:
                holder, _, private = name.partition(".")
                inner = getattr(outer, holder, None)
                if private:
                    inner = getattr(inner, "__dict__", {}).get(private)
                if inner is not None and all(inner is not known for _, known in chain):
                    chain.append((f"{path}.{name}", inner))
        return dict(chain)

    def is_shuffled(self) -> bool:
        """Whether one of the samplers is known to draw a random order."""
        chain = self.chain().values()
        return any(backend.is_shuffle(one) or getattr(one, "shuffle", None) is True for one in chain)

    def ranks(self) -> int | None:
        """The number of ranks among which the samplers split the data, if they say."""
        for sampler in self.chain().values():
            ranks = getattr(sampler, "num_replicas", getattr(sampler, "num_processes", None))
            if isinstance(ranks, int):
                return ranks
        return None

    def _generators(self) -> dict[str, Any]:
        owned = {"generator": self._generator}
        for path, sampler in self.chain().items():
            owned |= {f"{path}.{name}": value for name, value in getattr(sampler, "__dict__", {}).items()}
        return {path: value for path, value in owned.items() if rng.is_generator(value)}

    def capture(self, global_generators: Mapping[str, Any] = rng.GLOBAL) -> States:
        return {"global": rng.capture(global_generators), "own": rng.capture(self._generators())}

    def restore_own(self, states: States) -> None:
        rng.restore(states["own"], self._generators())

    def restore(self, states: States) -> None:
        self.restore_own(states)
        rng.restore(states["global"])

    def snapshot(self) -> bytes | None:
        """The pickled `state_dict` of each sampler that has one."""
        try:
            states = {path: one.state_dict() for path, one in self.chain().items() if is_stateful(one)}
            return pickle.dumps(states) if states else None
        except Exception:
            # Some libraries' methods of this name take arguments. Their samplers are only replayed.
            return None

    def load(self, snapshot: bytes | None) -> None:
        chain = self.chain()
        for path, state in (pickle.loads(snapshot) if snapshot else {}).items():
            if is_stateful(chain.get(path)):
                chain[path].load_state_dict(state)

    def epoch(self) -> int | None:
        """What `set_epoch` was last given."""
        for sampler in self.chain().values():
            if hasattr(sampler, "set_epoch"):
                epoch = getattr(sampler, "epoch", getattr(sampler, "_epoch", None))
                if isinstance(epoch, int):
                    return epoch
        return None

    def set_epoch(self, epoch: int | None) -> None:
        if epoch is not None and epoch != self.epoch():
            for sampler in self.chain().values():
                if hasattr(sampler, "set_epoch"):
                    sampler.set_epoch(epoch)

    def advance_to(self, epoch: int | None) -> None:
        """Sets the epoch, unless a later one is set already."""
        if epoch is not None and epoch > (self.epoch() or 0):
            self.set_epoch(epoch)
