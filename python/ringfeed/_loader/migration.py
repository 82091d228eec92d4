"""Brings a loader's state from any released version to the current one."""

from typing import Any

from .positions import Position, ResumePoint, State

VERSION = 2


def upgraded(state: Any) -> State:
    version = state.get("version") if isinstance(state, dict) else None
    if not isinstance(version, int) or "sampler_epoch" not in state:
        given = f"a dict with the keys {list(state)[:8]}" if isinstance(state, dict) else type(state).__name__
        raise ValueError(f"expected what ringfeed.DataLoader.state_dict() returns, but got {given}")
    if version > VERSION:
        raise ValueError(f"the loader's state has version {version}, which needs a newer ringfeed")
    state = _from_version_1(state) if version == 1 else state
    # Only ringfeed's own samplers are named in a state, and earlier releases had none.
    return {**state, "shape": {"sampler": None, **state["shape"]}}


def upgraded_pickle(attributes: dict[str, Any]) -> dict[str, Any]:
    """A pickled loader's attributes. The first release kept the loaded state in a private object."""
    attributes = dict(attributes)
    if "_pending" not in attributes:
        del attributes["_anchor"]
        old = attributes.pop("_ledger").pending
        attributes["_pending"] = old and (upgraded(old.state) | {"is_spent": old.is_spent}, old.random)
    return attributes


def _from_version_1(old: State) -> State:
    """Version 1 had other digests, and knew nothing of world sizes, files or a data set's generators."""
    state = {name: value for name, value in old.items() if name not in ("first_seed", "first_root")}
    state |= dict.fromkeys(["world_size", "initial_seed", "dataset_epoch", "samplers"])
    state |= {"version": 2, "generators": {}}
    if seeds := old["seeds"]:
        state["seeds"] = {name: seeds[name] for name in ("base", "round", "epoch", "offset")}
    progress = old["progress"]
    if progress and old["shape"]["iterable"]:
        size = old["shape"]["batch_size"] or 1
        state["delivered"] = sum(_delivered(point, size) for point in progress["marks"])
        state["dataset_epoch"] = _hugging_face_epoch(progress["marks"][0]["snapshot"])
        state["progress"] = progress | {
            "marks": list(map(_point_from_version_1, progress["marks"])),
            "random": progress["random"] and {"opened": progress["random"]},
        }
    elif progress:
        state["progress"] = {name: value for name, value in progress.items() if name != "check"} | {
            "checks": [],
            "last_crc": progress["check"],
            "first_snapshot": None,
            "latest_snapshot": None,
            "recent": None,
            "has_old_order": True,
        }
    return state


def _delivered(point: State, batch_size: int) -> int:
    """A worker's last answer counted as a batch, even if it had no samples."""
    batches: int = point["batches"]
    return min(batches, -(-point["samples"] // batch_size)) if point["has_ended"] else batches


def _hugging_face_epoch(snapshot: State | None) -> int | None:
    """The epoch in the state of a Hugging Face stream, or None if it is not such a state."""
    own = (snapshot or {}).get("dataset")
    return own.get("epoch") if isinstance(own, dict) and "examples_iterable" in own else None


def _point_from_version_1(old: State) -> State:
    position = Position(old["batches"], old["samples"], None if old["batches"] else 0)
    point, snapshot = ResumePoint(position, old["has_ended"]).saved(), old["snapshot"]
    if not snapshot or _hugging_face_epoch(snapshot) is not None:
        return point
    own = {"dataset": snapshot["dataset"]} if "dataset" in snapshot else None
    if not old["batches"]:
        return point | {"memory": own}
    return point | {
        "origin": list(position),
        "snapshot": snapshot,
        "next_memory": own if old["has_ended"] else None,
    }
