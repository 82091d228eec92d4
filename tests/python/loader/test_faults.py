"""Workers that are killed, and samples that are bad."""

import contextlib
import json
import os
import random
import signal
import subprocess
import time
import traceback
import warnings

import numpy as np
import psutil
import pytest
import torch
from torch.utils import data

import ringfeed
from helpers.faults import fail, failing, first_time, hang, segfault
from helpers.loaders import Made, Shards, WithGetitems, draws, rows
from helpers.processes import process_named, processes_end, run, script
from ringfeed._native import DUMP_STACK_SIGNAL


def seeded(dataset, *arguments, **options):
    return ringfeed.DataLoader(dataset, *arguments, generator=torch.Generator().manual_seed(0), **options)


def die_once():
    if first_time("died"):
        os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("kind", [lambda make: Made(400, make), lambda make: Shards([300, 100], make)])
def test_a_killed_worker_costs_one_warning_and_leaves_the_stream_unchanged(kind):
    expected = rows(seeded(kind(draws), 8, num_workers=2))
    loader = seeded(kind(failing(die_once, make=draws)), 8, num_workers=2)
    with pytest.warns(RuntimeWarning, match="prefetch-. died of SIGKILL on sample 237") as caught:
        assert rows(loader) == expected
    assert len(caught) == loader.stats().restarts == 1


@pytest.mark.filterwarnings("ignore:ringfeed")
@pytest.mark.parametrize("options", [{}, {"persistent_workers": True}, {"in_order": False}], ids=str)
@pytest.mark.parametrize("dataset", [Made(600, draws), Shards([300, 120, 180])], ids=["map", "iterable"])
def test_many_kills_at_any_moment_change_nothing(dataset, options):
    def epochs(chance):
        loader, seen = seeded(dataset, 4, num_workers=3, **options), []
        for _ in range(2):
            for batch in loader:
                seen += rows([batch])
                for worker in loader.stats().workers if chance.random() < 0.1 and chance is killer else ():
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(worker.pid, signal.SIGKILL if chance.random() < 0.6 else 0)
        return seen if loader.in_order else sorted(seen), loader.stats().restarts

    killer = random.Random(1)
    (calm, _), (disturbed, restarts) = epochs(random.Random(1)), epochs(killer)
    assert disturbed == calm and restarts > 10


DATASETS = {
    "map": lambda make: Made(300, make),
    "subset": lambda make: data.Subset(Made(300, make), range(300)),
    "getitems": lambda make: WithGetitems(300, make),
    "iterable": lambda make: Shards([300, 0], make),
}
FAULTS = {
    "crash": (segfault, RuntimeError, "died of SIGSEGV 3 times on sample 237"),
    "hang": (hang, RuntimeError, "timed out after 1 seconds.* on sample 237"),
    "raise": (fail, KeyError, "sample 237.*no label"),
}


@pytest.mark.filterwarnings("ignore:ringfeed")
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("kind", DATASETS)
def test_a_bad_sample_is_named_with_the_workers_stack(kind, fault):
    action, error, message = FAULTS[fault]
    timeout = 1 if action is hang else 0
    batches, seen = (
        iter(ringfeed.DataLoader(DATASETS[kind](failing(action)), 8, num_workers=2, timeout=timeout)),
        [],
    )
    with pytest.raises(error, match=message) as caught:
        for batch in batches:
            seen += batch.tolist()
    assert "in sample_code" in str(caught.value) and seen == list(range(232))
    if kind != "iterable":
        assert torch.cat(list(batches)).tolist() == list(range(240, 300))


def hang_and_hear_late():
    signal.pthread_sigmask(signal.SIG_BLOCK, [DUMP_STACK_SIGNAL])
    while DUMP_STACK_SIGNAL not in signal.sigpending():
        time.sleep(0.01)
    time.sleep(0.3)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [DUMP_STACK_SIGNAL])


@pytest.mark.filterwarnings("ignore:ringfeed")
def test_a_worker_that_is_slow_to_hear_of_its_deadline_still_gives_its_stack():
    dataset = Made(300, failing(hang_and_hear_late))
    with pytest.raises(RuntimeError, match=r"(?s)timed out.*in sample_code"):
        list(ringfeed.DataLoader(dataset, sampler=[237], num_workers=1, timeout=0.5))


def test_a_crash_gives_its_stack_after_a_library_has_replaced_the_handler():
    source = """
        import ctypes, faulthandler
        faulthandler.enable()
        ctypes.CDLL(None).signal(signal.SIGSEGV, None)
        try:
            list(ringfeed.DataLoader(Made(1, lambda _: segfault()), num_workers=1))
        except RuntimeError as error:
            print(error)
    """
    assert "in segfault" in run(script(source)).stdout


@pytest.mark.filterwarnings("ignore:ringfeed")
def test_keys_collators_and_exits_are_named_too():
    keyed = Made(2, failing(segfault, bad=["dog"], make=str))
    with pytest.raises(RuntimeError, match="SIGSEGV 3 times on sample 'dog'"):
        list(ringfeed.DataLoader(keyed, 2, sampler=["cat", "dog"], num_workers=1))
    with pytest.raises(RuntimeError, match=r"exited \(status 3\) 3 times on sample 237"):
        list(ringfeed.DataLoader(Made(300, failing(lambda: exit(3))), sampler=np.array([237]), num_workers=1))
    with pytest.raises(RuntimeError, match=r"SIGSEGV 3 times on batch 0 \(samples 0, 1\)"):
        list(
            ringfeed.DataLoader(range(2), 2, num_workers=1, collate_fn=lambda _: segfault(), on_error="skip")
        )
    with pytest.raises(RuntimeError, match="entry 13 is sample 237"):
        list(ringfeed.DataLoader(Made(300, lambda index: np.zeros(1 + (index == 237))), 16, num_workers=1))
    with pytest.raises(TypeError, match=r"batch 0 \(samples 0\).*cannot pickle 'generator'"):
        list(ringfeed.DataLoader([0], num_workers=1, collate_fn=lambda samples: (n for n in samples)))


@pytest.mark.filterwarnings("ignore:ringfeed")
def test_a_sample_that_is_always_killed_is_named_but_never_skipped():
    dataset = Made(300, failing(lambda: os.kill(os.getpid(), signal.SIGKILL)))
    with pytest.raises(RuntimeError, match=r"SIGKILL on sample 237.*out of memory"):
        list(ringfeed.DataLoader(dataset, 8, num_workers=1, on_error="skip"))


class Picky(Exception):
    def __init__(self, path, code):
        super().__init__(f"{path} gave {code}")
        self.code = code


@pytest.mark.parametrize("workers", [0, 1])
def test_exceptions_keep_their_type_and_attributes(workers):
    class Local(ValueError):
        pass

    def throw(error):
        raise error

    cases = [
        (lambda: open("missing.jpg"), FileNotFoundError, {"errno": 2, "filename": "missing.jpg"}),  # noqa: SIM115
        (lambda: b"\xff".decode(), UnicodeDecodeError, {"start": 0}),
        (lambda: json.loads("{"), json.JSONDecodeError, {"pos": 1}),
        (lambda: __import__("absent"), ModuleNotFoundError, {"name": "absent"}),
        (lambda: None.shape, AttributeError, {}),
        (lambda: throw(Picky("a.jpg", 404)), Picky, {"code": 404}),
        (lambda: throw(Local(lambda: "unpicklable")), Local, {}),
        (lambda: throw(AssertionError()), AssertionError, {}),
        (lambda: next(iter([])), RuntimeError, {}),
    ]
    for action, kind, attributes in cases:
        with pytest.raises(kind) as caught:
            list(ringfeed.DataLoader(Made(300, failing(action)), sampler=[237], num_workers=workers))
        assert caught.type is kind and "sample 237" in str(caught.value)
        assert {name: getattr(caught.value, name) for name in attributes} == attributes
        assert "in sample_code" in "".join(traceback.format_exception(caught.value))
    with pytest.raises(subprocess.CalledProcessError, match="sample 237"):
        dataset = Made(300, failing(lambda: subprocess.run("false", check=True)))
        list(ringfeed.DataLoader(dataset, sampler=[237], num_workers=workers))


@pytest.mark.long
def test_a_long_stall_warns_without_a_timeout():
    batches = iter(ringfeed.DataLoader(Made(300, failing(hang)), sampler=[237], num_workers=1))
    with warnings.catch_warnings(action="error"), pytest.raises(RuntimeWarning, match="stuck on sample 237"):
        next(batches)


def test_a_killed_supervisor_is_an_error_and_the_state_resumes():
    loader = ringfeed.DataLoader(range(50), None, num_workers=2, persistent_workers=True)
    batches = iter(loader)
    seen = [next(batches)]
    process_named("rf:supervisor").kill()
    assert processes_end()
    with pytest.raises(RuntimeError, match="supervisor was killed"):
        for batch in batches:
            seen.append(batch)
    loader.load_state_dict(loader.state_dict())
    assert seen + list(loader) == list(range(50))


def test_stats_tell_slow_data_from_a_slow_model():
    slow = Made(40, lambda index: time.sleep(0.5 if index == 17 else 0.01) or index)
    loader = ringfeed.DataLoader(slow, 2, num_workers=2, persistent_workers=True)
    assert loader.stats().bottleneck == "unknown"
    list(loader)
    stats = loader.stats()
    assert (stats.bottleneck, stats.batches, stats.slowest[0].name) == ("data", 20, "sample 17")
    assert stats.slowest[0].seconds >= 0.5
    for worker in stats.workers:
        assert psutil.Process(worker.pid).name().startswith("rf:prefetch") and 0 < worker.private < worker.rss
    assert len(stats.workers) == 2 and "sample 17" in str(stats)

    loader = ringfeed.DataLoader(range(10), num_workers=1)
    for _ in loader:
        time.sleep(0.2)
    assert loader.stats().bottleneck == "model" and loader.stats().workers[0].rss > 0


def test_each_percentile_of_the_waits_lies_between_the_samples_delays_and_what_the_loop_measures():
    delays, measured = [0, *random.Random(0).sample([step / 5000 for step in range(100)], 100)], []
    batches = iter(loader := ringfeed.DataLoader(Made(101, lambda index: time.sleep(delays[index]) or index)))
    for _ in delays:
        asked = time.monotonic()
        next(batches)
        measured.append(time.monotonic() - asked)
    # An epoch's first batch is reported apart.
    stats, least, most = loader.stats(), sorted(delays[1:]), sorted(measured[1:])
    for percent, wait in {50: stats.wait_p50, 90: stats.wait_p90, 99: stats.wait_p99}.items():
        assert least[percent - 1] <= wait <= most[percent - 1]
    assert 0 < stats.first_batch <= measured[0]
