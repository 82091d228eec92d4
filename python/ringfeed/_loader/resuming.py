"""Turns a loaded state into the progress that an epoch goes on from."""

from dataclasses import replace

from .._backend import backend
from .._datasets.batching import batching_of
from .._inspect import rng
from .._inspect.digest import digest
from .._inspect.samplers import Samplers
from .._inspect.subsets import subsets_digest
from .config import LoaderConfig
from .elastic import ElasticRun, is_elastic
from .positions import ResumePoint, State, StreamPositions
from .run import SamplerRun
from .sampler import ReplayedRun


def is_seeded_alike(state: State) -> bool:
    """Whether the program that saved the state had given torch the same seed as this one."""
    return state["initial_seed"] in (None, backend.initial_seed())


def check_other_rank(state: State, config: LoaderConfig, samplers: Samplers) -> None:
    """Refuses another rank's state unless it says where this rank was too."""
    progress = state["progress"]
    if config.is_iterable:
        remembers = state["seeds"]["epoch"] > 0 and any(point["memory"] for point in progress["marks"])
        is_enough = is_seeded_alike(state) and not remembers
    else:
        has_own_order = config.is_shuffled and samplers.ranks() is None and not is_seeded_alike(state)
        is_enough = not (has_own_order or progress["first_snapshot"])
    if not is_enough and config.options.on_mismatch == "raise":
        raise ValueError(
            f"the loader's state is that of rank {state['rank']}, and does not say where this rank was, so "
            "going on would repeat or lose samples. Save each rank's state_dict(), and load it on the same "
            'rank. To go on inexactly, pass on_mismatch="skip"'
        )


def check_epoch(loaded: int | None, now: int | None, config: LoaderConfig) -> None:
    """Refuses a loop that has gone back to an earlier epoch since the state was loaded."""
    if loaded is not None and now is not None and now < loaded and config.options.on_mismatch == "raise":
        raise ValueError(
            f"the loader's state is from the middle of epoch {loaded}, but set_epoch({now}) was called after "
            f"it was loaded, so epochs would be repeated. Start the loop at epoch {loaded}, or start afresh "
            'by not loading the state. To go on all the same, pass on_mismatch="skip"'
        )


def check_subsets(state: State, config: LoaderConfig) -> None:
    """Refuses other samples than the state's. A loop may still choose them after the state is loaded."""
    saved = state.get("subsets")
    if saved is None or config.options.on_mismatch != "raise":
        return
    if subsets_digest(config.contents()) != saved:
        raise ValueError(
            "cannot resume in the middle of an epoch: a subset has other indices than when the state was "
            "saved, so going on would repeat or lose samples. Give random_split, train_test_split or shuffle "
            'a seed, or save the indices. To go on inexactly, pass on_mismatch="skip"'
        )


def progress_of(
    state: State, config: LoaderConfig, samplers: Samplers, *, is_own: bool, is_over: bool
) -> SamplerRun | StreamPositions | None:
    """Replays the sampler, if there is one. `is_over` says that no more of the epoch is needed."""
    saved = state["progress"]
    if not saved:
        return None
    if config.is_iterable:
        positions = StreamPositions.load(saved)
        return (
            positions
            if is_own
            else StreamPositions([ResumePoint()] * len(positions.points), 0, positions.pipe_seed)
        )
    if (batching := batching_of(samplers.sampler)) or is_elastic(state):
        return ElasticRun(samplers, batching, saved) if batching and not is_over else None
    if not is_own:
        saved = saved | {"checks": [], "last_crc": None, "latest_snapshot": None, "recent": None}
    return ReplayedRun(
        samplers, replace(config.options, on_mismatch="skip") if is_over else config.options, state=saved
    )


def restore_generators(state: State, config: LoaderConfig, *, is_own: bool) -> None:
    """Restores the generators that a map-style data set keeps."""
    if not state["generators"]:
        return
    generators = config.contents().generators
    if is_own:
        rng.restore(state["generators"], generators)
    elif not config.workers:
        # Another rank's states would make the ranks alike, and this rank's own would repeat its first draws.
        for path, own in rng.capture(generators).items():
            rng.seeder(generators[path])(digest((own, state["generators"].get(path))))
