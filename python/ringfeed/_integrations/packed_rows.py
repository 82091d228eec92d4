"""Keeps the documents of packed rows apart under Hugging Face's Trainer.

Given a tokenizer, the Trainer pads with a collator that adds an `attention_mask`. For full rows that mask
hides nothing, but any mask makes transformers overlook `position_ids` and attend across the documents.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from .._inspect.contents import Contents
from .._inspect.libraries import exported


def keep_documents_apart(loader: Any) -> None:
    """Has a loader that pads the rows of a `Pack` leave out a mask that hides nothing."""
    pack = exported("ringfeed._datasets.pack", "Pack")
    padder = exported("transformers.data.data_collator", "DataCollatorWithPadding")
    collate = getattr(loader, "collate_fn", None)
    if not (pack and padder and collate) or getattr(collate, "func", None) is _without_idle_mask:
        return
    # The Trainer wraps its collator in one that removes unused columns.
    if isinstance(getattr(collate, "data_collator", collate), padder) and _holds(loader.dataset, pack):
        loader.collate_fn = partial(_without_idle_mask, collate)


def _holds(dataset: Any, kind: type) -> bool:
    return bool(Contents({"dataset": dataset}).instances(kind))


def _without_idle_mask(collate: Callable[[Any], Any], samples: Any) -> Any:
    batch = collate(samples)
    if "position_ids" in batch and "attention_mask" in batch and batch["attention_mask"].all():
        del batch["attention_mask"]
    return batch
