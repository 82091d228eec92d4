"""The `collate_fn` for samples of different lengths."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from .. import _native
from .._backend import backend
from .._common.pickling import dumps
from .._common.public import public

_IGNORED_LABEL = -100


def _columns(samples: Sequence[Any]) -> dict[str, list[Any]]:
    if not len(samples) or not isinstance(samples[0], Mapping):
        return {"input_ids": list(samples)}
    names = samples[0].keys()
    for position, sample in enumerate(samples):
        if not isinstance(sample, Mapping) or sample.keys() != names:
            own = list(sample) if isinstance(sample, Mapping) else f"a {type(sample).__name__}"
            raise ValueError(
                f"sample 0 of the batch has the keys {list(names)}, and sample {position} has {own}"
            )
    return {name: [sample[name] for sample in samples] for name in names}


@public
class PadCollator:
    """A `collate_fn` that pads samples to the longest in their batch. Rust writes the batch in place.

    A sample is a sequence of token ids, or a dict. A batch is a dict, in which bare ids are `input_ids`. Each
    list, array or tensor of numbers is padded along its first axis, and other values are collated as usual.
    A batch with `input_ids` gets an `attention_mask`, unless its samples have one.

    Args:
        pad_id: What `input_ids` and `decoder_input_ids` are padded with.
        labels: Whether to give samples that have no `labels` their `input_ids`, for a language model.
        pad_values: What some keys are padded with. The default is -100 for `labels`, and otherwise 0.
        side: "right" puts the padding after each sample, and "left" before it.
        pad_to_multiple_of: Rounds the padded length up to a multiple of this.

    Example:
        >>> batch = ringfeed.PadCollator(pad_id=9, labels=True)([[5, 6, 7], [8]])
        >>> {name: tensor[1].tolist() for name, tensor in batch.items()}
        {'input_ids': [8, 9, 9], 'attention_mask': [1, 0, 0], 'labels': [8, -100, -100]}
    """

    def __init__(
        self,
        pad_id: int = 0,
        *,
        labels: bool = False,
        pad_values: Mapping[str, float] | None = None,
        side: Literal["right", "left"] = "right",
        pad_to_multiple_of: int = 1,
    ) -> None:
        if not hasattr(pad_id, "__index__"):
            raise TypeError(
                f"pad_id should be a token's id, but got {pad_id!r}. If the tokenizer has no padding token, "
                "pass its eos_token_id"
            )
        if side not in ("right", "left"):
            raise ValueError(f'side should be "right" or "left", but got {side!r}')
        if not 1 <= operator.index(pad_to_multiple_of) <= 1 << 24:
            raise ValueError(f"pad_to_multiple_of should be from 1 to 2^24, but got {pad_to_multiple_of}")
        values = {
            "input_ids": pad_id,
            "decoder_input_ids": pad_id,
            "labels": _IGNORED_LABEL,
            **(pad_values or {}),
        }
        self._options = (values, pad_to_multiple_of, side == "left", bool(labels))

    def __call__(self, samples: Sequence[Any]) -> dict[str, Any]:
        return _native.Padding(*self._options).collate(
            _columns(samples), backend.default_collate, backend.wrap
        )

    def _writer(self, samples: Sequence[Any]) -> _native.BatchWriter:
        """The batch as a worker writes it to a slot."""
        return _native.Padding(*self._options).writer(_columns(samples), backend.default_collate, dumps)
