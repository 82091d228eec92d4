"""The trainer's side of hosted vector environments, whose environments it lines up as one's."""

import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import numpy.typing as npt
from gymnasium.vector import AutoresetMode

from . import misuse
from .base_client import BaseEnvironments, StepResult
from .client import Environments
from .hosted import Description, Hosted, ResetOrder
from .infos import single_info
from .packed_columns import joined
from .spaces import Codec
from .worker import Action, EnvReport


class HostedCodec:
    """A `Codec` whose observation is the rows of one vector environment, padded to the longest."""

    def __init__(self, codec: Codec, counts: list[int]) -> None:
        self._codec, self._most, self.size = codec, max(counts), codec.size * max(counts)
        is_used = np.arange(self._most) < np.array(counts)[:, None]
        self._used = None if is_used.all() else is_used.ravel()

    def plain(self) -> None:
        return None

    def encode(self, rows: Any) -> tuple[npt.NDArray[Any] | None, Any]:
        if not self.size:
            return None, rows
        if len(rows) < self._most:
            rows = np.concatenate(
                [rows, np.zeros_like(rows, shape=(self._most - len(rows), *rows.shape[1:]))]
            )
        return rows, None

    def empty(self, count: int) -> npt.NDArray[Any]:
        return self._codec.empty(count * self._most)

    def batch(self, rows: npt.NDArray[Any]) -> Any:
        return self._codec.batch(rows if self._used is None else rows[self._used])

    def single(self, rows: npt.NDArray[Any]) -> Any:
        return rows

    def stack(self, observations: Sequence[Any]) -> Any:
        return self._codec.stack(list(itertools.chain.from_iterable(observations)))


def _set_members(hosted: Hosted, setting: tuple[Action, str, tuple[int, ...]], values: list[Any]) -> None:
    action, name, members = setting
    hosted.apply(action, {member: (name, value) for member, value in zip(members, values, strict=True)})


def _ranges(counts: Iterable[int]) -> list[range]:
    return [range(*ends) for ends in itertools.pairwise(itertools.accumulate(counts, initial=0))]


class HostedEnvironments(BaseEnvironments):
    """The environments of hosted vector environments, each of which is called a *vector* here."""

    def __init__(
        self,
        makers: Sequence[Callable[[], Any]],
        workers: int,
        mode: AutoresetMode | None,
        *,
        joins_infos: bool,
        **options: Any,
    ) -> None:
        """With no `mode`, the vectors' own holds. If it `joins_infos`, those may replace the reports."""
        # The threads that several workers wake at once would often share a core, while another is idle.
        cores = sorted(os.sched_getaffinity(0))
        has_cores = len(makers) == workers == len(cores)
        hosted = [
            partial(Hosted, maker, cores[vector] if has_cores else None)
            for vector, maker in enumerate(makers)
        ]
        self._vectors = vectors = Environments.start(
            hosted, workers, AutoresetMode.NEXT_STEP.value, **options
        )
        self.native, self.workers, self._joins_infos = vectors.native, vectors.workers, joins_infos
        self.close = vectors.close
        self._finals: dict[int, Any] = {}
        self._reward_shape: tuple[int, ...] = ()
        try:
            self._set_up(vectors.call(Hosted.describe), mode)
        except BaseException:
            vectors.close()
            raise

    def _set_up(self, descriptions: list[Description], mode: AutoresetMode | None) -> None:
        first, vectors = descriptions[0], self._vectors
        self.description, self.mode = first, _checked_mode([own.mode for own in descriptions], mode)
        spaces = [own.observation_space for own in descriptions]
        misuse.check_observation_spaces(spaces, spaces[0], may_differ=False)
        misuse.check_action_spaces([own.action_space for own in descriptions])
        counts = [own.num_envs for own in descriptions]
        self.shares, self._members = _ranges(counts), _ranges(own.members for own in descriptions)
        self.count, self.members, self._is_even = sum(counts), self._members[-1].stop, len(set(counts)) == 1
        self._codec = Codec(first.observation_space, is_shared=True, converts=True)
        vectors.observe(HostedCodec(self._codec, counts))  # type: ignore[arg-type]
        self.native.set_mode(self.mode.value)
        vectors.set(setattr, "mode", dict.fromkeys(range(vectors.count), self.mode))
        vectors.set(setattr, "first", {vector: share.start for vector, share in enumerate(self.shares)})
        seeds = [seed for own in descriptions for seed in own.fixed_seeds or ()]
        if len(set(seeds)) < len(seeds):
            later = [vector for vector, own in enumerate(descriptions) if vector and own.fixed_seeds]
            vectors.call(Hosted.shift_seeds, envs=later)

    def settle(self) -> None:
        self._vectors.settle()

    def shut_down(self, timeout: float | None = None) -> None:
        self._vectors.shut_down(timeout)

    def start_reset(self, mask: list[bool], seeds: Sequence[int | None], options: list[Any] | None) -> None:
        orders, own_seeds = [], []
        for share in self.shares:
            own = slice(share.start, share.stop)
            chosen = [env for env in share if mask[env]]
            given = [options[env] for env in chosen] if options else []
            if any(one is not given[0] and one != given[0] for one in given):
                raise ValueError("the environments of one vector environment cannot have different options")
            listed = [None if seed is None else int(seed) for seed in seeds[own]]
            orders.append(ResetOrder(np.array(mask[own]), listed, given[0] if given else None))
            own_seeds.append(next((seeds[env] for env in chosen if seeds[env] is not None), None))
        self._vectors.start_reset([bool(order.mask.any()) for order in orders], own_seeds, orders)

    def start_step(self, actions: npt.NDArray[Any] | list[Any]) -> None:
        if self._is_even and not isinstance(actions, list):
            return self._vectors.start_step(actions.reshape(len(self.shares), -1, *actions.shape[1:]))
        return self._vectors.start_step([actions[share.start : share.stop] for share in self.shares])

    def outcome(self, timeout: float | None = None) -> StepResult:
        by_vector = self._vectors.outcome(timeout)
        observations, lost, reports = by_vector.observations, by_vector.faults, by_vector.reports
        each = [report.value.get("packed") for report in reports]
        if self._joins_infos and len(each) == len(self.shares) and all(each) and (own := joined(each)):
            self._reward_shape = own["rewards"].shape[1:]
            return StepResult(
                observations, own["rewards"], own["terminated"], own["truncated"], None, [], own["infos"]
            )
        reports = [
            report._replace(value=joined([own])) if own else report
            for report, own in zip(reports, each, strict=True)
        ]
        return self._one_by_one(observations, lost, reports)

    def _one_by_one(self, observations: Any, lost: Any, reports: list[EnvReport]) -> StepResult:
        """A result with a report for each environment, which any infos, endings and faults allow."""
        stepped = [report for report in reports if "rewards" in report.value]
        self._reward_shape = stepped[0].value["rewards"].shape[1:] if stepped else self._reward_shape
        rewards = np.zeros((self.count, *self._reward_shape))
        terminated, truncated, faults = np.zeros((3, self.count), np.bool_)
        self._finals = {}
        for report in stepped:
            share, own = self.shares[report.env], report.value
            rewards[share] = own["rewards"]
            terminated[share], truncated[share] = own["terminated"], own["truncated"]
            self._finals |= {
                share[row]: ending.final_observation for row, ending in own.get("endings", {}).items()
            }
        for vector in () if lost is None else np.flatnonzero(lost).tolist():
            share = self.shares[vector]
            truncated[share] = faults[share] = True
            if self.mode is AutoresetMode.SAME_STEP:
                last = self._vectors.final(vector)
                self._finals |= {env: self._codec.single_of(last, row) for row, env in enumerate(share)}
        each = [one for report in reports for one in self._reports_of(report)]
        return StepResult(
            observations, rewards, terminated, truncated, None if lost is None else faults, each
        )

    def _reports_of(self, report: EnvReport) -> Iterable[EnvReport]:
        """What each of a vector's environments would have reported alone."""
        own, endings = report.value, report.value.get("endings", {})
        for row, env in enumerate(self.shares[report.env]):
            if ending := endings.get(row):
                yield EnvReport(env, False, ending.final_info)
                yield EnvReport(env, True, ending.info)
            elif not report.is_reset or own["mask"][row]:
                yield EnvReport(env, report.is_reset, single_info(own["infos"], row))

    def final(self, env: int) -> Any:
        return self._finals[env]

    def _by_vector(self, values: dict[int, Any]) -> dict[int, dict[int, Any]]:
        """For each vector with any of these members, their values by their numbers in that vector."""
        parts = (
            {member - own.start: values[member] for member in own if member in values}
            for own in self._members
        )
        return {vector: part for vector, part in enumerate(parts) if part}

    def start_call(self, action: Action, arguments: dict[int, tuple[Any, ...]]) -> None:
        self._vectors.start_call(
            Hosted.apply, {vector: (action, own) for vector, own in self._by_vector(arguments).items()}
        )

    def results(self, timeout: float | None = None) -> dict[int, Any]:
        by_vector = self._vectors.results(timeout).items()
        return {
            self._members[vector][member]: result
            for vector, own in by_vector
            for member, result in own.items()
        }

    def set(self, action: Action, name: str, values: dict[int, Any]) -> None:
        settings: dict[Any, dict[int, Any]] = {}
        for vector, own in self._by_vector(values).items():
            settings.setdefault((action, name, tuple(own)), {})[vector] = list(own.values())
        for setting, own in settings.items():
            self._vectors.set(_set_members, setting, own)


def _checked_mode(own: list[AutoresetMode], wanted: AutoresetMode | None) -> AutoresetMode:
    """A partial reset can be added after any episode's end, but one that a vector makes cannot be put off."""
    if wanted is None and len(set(own)) > 1:
        raise ValueError(
            f"the vector environments have different autoreset modes: {[mode.value for mode in own]}"
        )
    wanted = wanted or own[0]
    for mode in own:
        is_kept = mode is wanted or (mode, wanted) == (AutoresetMode.NEXT_STEP, AutoresetMode.DISABLED)
        if not (is_kept or wanted is AutoresetMode.SAME_STEP):
            raise ValueError(
                f"a vector environment with the autoreset mode {mode.value} cannot have {wanted.value}"
            )
    return wanted
