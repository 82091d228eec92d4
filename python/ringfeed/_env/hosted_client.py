"""The trainer's side of hosted vector environments, whose environments it lines up as one's."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import numpy.typing as npt
from gymnasium.vector import AutoresetMode

from . import misuse
from .client import Environments, StepResult
from .hosted import Description, Hosted, ResetOrder
from .infos import joined_infos, single_info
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


class HostedEnvironments:
    """Has the methods of `Environments`. A *host* is one of the vector environments."""

    def __init__(
        self,
        makers: Sequence[Callable[[], Any]],
        workers: int,
        mode: AutoresetMode | None,
        *,
        joins_infos: bool,
        **options: Any,
    ) -> None:
        """With no `mode`, the hosts' own holds. If it `joins_infos`, they may replace a result's reports."""
        hosted = [partial(Hosted, maker) for maker in makers]
        self._hosts = hosts = Environments.start(hosted, workers, AutoresetMode.NEXT_STEP.value, **options)
        self.native, self.workers, self._joins_infos = hosts.native, hosts.workers, joins_infos
        self.close, self.shut_down, self.settle = hosts.close, hosts.shut_down, hosts.settle
        self._finals: dict[int, Any] = {}
        self._reward_shape: tuple[int, ...] = ()
        try:
            self._set_up(hosts.call(Hosted.describe), mode)
        except BaseException:
            hosts.close()
            raise

    def _set_up(self, descriptions: list[Description], mode: AutoresetMode | None) -> None:
        first, hosts = descriptions[0], self._hosts
        self.description, self.mode = first, _checked_mode([own.mode for own in descriptions], mode)
        spaces = [own.observation_space for own in descriptions]
        misuse.check_observation_spaces(spaces, spaces[0], may_differ=False)
        misuse.check_action_spaces([own.action_space for own in descriptions])
        counts = [own.num_envs for own in descriptions]
        self.shares, self._members = _ranges(counts), _ranges(own.members for own in descriptions)
        self.count, self.members, self._is_even = sum(counts), self._members[-1].stop, len(set(counts)) == 1
        self._codec = Codec(first.observation_space, is_shared=True, converts=True)
        hosts.observe(HostedCodec(self._codec, counts))  # type: ignore[arg-type]
        self.native.set_mode(self.mode.value)
        hosts.set(setattr, "mode", dict.fromkeys(range(hosts.count), self.mode))
        hosts.set(setattr, "first", {host: share.start for host, share in enumerate(self.shares)})
        seeds = [seed for own in descriptions for seed in own.fixed_seeds or ()]
        if len(set(seeds)) < len(seeds):
            later = [host for host, own in enumerate(descriptions) if host and own.fixed_seeds]
            hosts.call(Hosted.shift_seeds, envs=later)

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
        self._hosts.start_reset([bool(order.mask.any()) for order in orders], own_seeds, orders)

    def start_step(self, actions: npt.NDArray[Any] | list[Any]) -> None:
        if self._is_even and not isinstance(actions, list):
            return self._hosts.start_step(actions.reshape(len(self.shares), -1, *actions.shape[1:]))
        return self._hosts.start_step([actions[share.start : share.stop] for share in self.shares])

    def outcome(self, timeout: float | None = None) -> StepResult:
        observations, _, _, _, lost, reports, _ = self._hosts.outcome(timeout)
        results = [report.value for report in reports]
        is_plain = lost is None and len(reports) == len(self.shares)
        if not (is_plain and all("rewards" in own and "endings" not in own for own in results)):
            return self._uneven(observations, lost, reports)
        columns = (
            np.concatenate([own[name] for own in results]) for name in ("rewards", "terminated", "truncated")
        )
        rewards, terminated, truncated = columns
        self._reward_shape = rewards.shape[1:]
        infos = joined_infos([own["infos"] for own in results], self.shares) if self._joins_infos else None
        each = [] if infos is not None else [one for report in reports for one in self._reports_of(report)]
        return StepResult(observations, rewards, terminated, truncated, None, each, infos)

    def _uneven(self, observations: Any, lost: Any, reports: list[EnvReport]) -> StepResult:
        """The result of a reset, or of a step in which episodes began or hosts were lost."""
        stepped = [report for report in reports if "rewards" in report.value]
        self._reward_shape = stepped[0].value["rewards"].shape[1:] if stepped else self._reward_shape
        rewards = np.zeros((self.count, *self._reward_shape))
        terminated, truncated, faults = np.zeros((3, self.count), np.bool_)
        self._finals = {}
        for report in stepped:
            share, own = self.shares[report.env], report.value
            rewards[share], terminated[share], truncated[share] = (
                own["rewards"],
                own["terminated"],
                own["truncated"],
            )
            self._finals |= {
                share[row]: ending.final_observation for row, ending in own.get("endings", {}).items()
            }
        for host in () if lost is None else np.flatnonzero(lost).tolist():
            share = self.shares[host]
            truncated[share] = faults[share] = True
            if self.mode is AutoresetMode.SAME_STEP:
                last = self._hosts.final(host)
                self._finals |= {env: self._codec.single_of(last, row) for row, env in enumerate(share)}
        each = [one for report in reports for one in self._reports_of(report)]
        return StepResult(
            observations, rewards, terminated, truncated, None if lost is None else faults, each
        )

    def _reports_of(self, report: EnvReport) -> Iterable[EnvReport]:
        """What each of a host's environments would have reported alone."""
        own, endings = report.value, report.value.get("endings", {})
        for row, env in enumerate(self.shares[report.env]):
            if ending := endings.get(row):
                yield EnvReport(env, False, ending.final_info)
                yield EnvReport(env, True, ending.info)
            elif not report.is_reset or own["mask"][row]:
                yield EnvReport(env, report.is_reset, single_info(own["infos"], row))

    def final(self, env: int) -> Any:
        return self._finals[env]

    def _by_host(self, values: dict[int, Any]) -> dict[int, dict[int, Any]]:
        """For each host with any of these members, their values by their numbers in that host."""
        parts = (
            {member - own.start: values[member] for member in own if member in values}
            for own in self._members
        )
        return {host: part for host, part in enumerate(parts) if part}

    def start_call(self, action: Action, arguments: dict[int, tuple[Any, ...]]) -> None:
        self._hosts.start_call(
            Hosted.apply, {host: (action, own) for host, own in self._by_host(arguments).items()}
        )

    def results(self, timeout: float | None = None) -> dict[int, Any]:
        by_host = self._hosts.results(timeout).items()
        return {
            self._members[host][member]: result for host, own in by_host for member, result in own.items()
        }

    def call(self, action: Action, *arguments: Any, envs: Iterable[int] | None = None) -> list[Any]:
        chosen = [range(self.members)[env] for env in (range(self.members) if envs is None else envs)]
        self.start_call(action, dict.fromkeys(chosen, arguments))
        results = self.results()
        return [results[env] for env in chosen]

    def set(self, action: Action, name: str, values: dict[int, Any]) -> None:
        settings: dict[Any, dict[int, Any]] = {}
        for host, own in self._by_host(values).items():
            settings.setdefault((action, name, tuple(own)), {})[host] = list(own.values())
        for setting, own in settings.items():
            self._hosts.set(_set_members, setting, own)


def _checked_mode(own: list[AutoresetMode], wanted: AutoresetMode | None) -> AutoresetMode:
    """A partial reset can be added after any episode's end, but one that a host makes cannot be put off."""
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
