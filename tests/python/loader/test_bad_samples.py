"""What `on_error="skip"` passes over, and what takes a skipped sample's place."""

import contextlib
import errno
import itertools
import math
import os
import signal
import urllib.error

import pytest
from torch.utils import data

import ringfeed
from helpers.faults import fail, failing, first_time, hang, segfault
from helpers.loaders import Made, Shards, Streamed, WithGetitems, lists

pytestmark = pytest.mark.filterwarnings("ignore:ringfeed")


class InOrder(data.SubsetRandomSampler):
    """It counts as a shuffle, and its order is known."""

    def __iter__(self):
        return iter(self.indices)


@pytest.mark.parametrize("is_shuffled", [False, True])
@pytest.mark.parametrize("kind", [Made, WithGetitems])
@pytest.mark.parametrize(
    ("action", "options"),
    [(fail, {}), (fail, {"num_workers": 2}), (segfault, {"num_workers": 2})],
)
def test_a_skipped_sample_is_left_out_or_in_a_shuffled_pass_replaced(kind, action, options, is_shuffled):
    bad, sampler = (3, 6, 7, 8), InOrder(range(11)) if is_shuffled else None
    loader = ringfeed.DataLoader(
        kind(11, failing(action, bad)), 3, sampler=sampler, on_error="skip", **options
    )
    with pytest.warns(RuntimeWarning) as caught:
        epochs = [lists(loader) for _ in range(2)]
    # The spare of batch 2 is sample 3, which is bad too.
    assert epochs == [[[0, 1, 2], [4, 4, 5] if is_shuffled else [4, 5], [9, 10]]] * 2
    assert sum("skipping" in str(warning.message) for warning in caught) == len(bad)
    assert sorted(loader.stats().skipped) == [f"sample {index}" for index in bad]
    assert loader.stats().restarts <= 6 * len(bad)


@pytest.mark.parametrize("kind", [Made, WithGetitems])
def test_a_sample_that_passes_the_timeout_is_skipped(kind):
    loader = ringfeed.DataLoader(kind(6, failing(hang, [3])), 3, num_workers=2, timeout=1, on_error="skip")
    assert lists(loader) == [[0, 1, 2], [4, 5]] and loader.stats().skipped == ("sample 3",)


@pytest.mark.parametrize("action", [fail, segfault])
def test_skipping_keeps_a_shuffled_pass_as_long_and_stops_at_its_budget(action):
    options = {"sampler": InOrder(range(10)), "num_workers": 2, "on_error": "skip", "max_skipped": 2}
    batches = iter(ringfeed.DataLoader(Made(10, failing(action, (0, 5, 7))), None, **options))
    assert [next(batches) for _ in range(7)] == [1, 1, 2, 3, 4, 4, 6]
    with pytest.raises((KeyError, RuntimeError), match=r"(?s)sample 7.*max_skipped"):
        next(batches)


def system_error(number):
    return OSError(number, os.strerror(number))


def caused_by(cause):
    error = ValueError("cannot load the image")
    error.__cause__ = cause
    return error


def status(code):
    return urllib.error.HTTPError("image.jpg", code, "no", {}, None)


def raising_once(error):
    def action():
        if first_time("raised"):
            raise error

    return failing(action, [3])


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "error",
    [
        *map(system_error, [errno.EMFILE, errno.EIO, errno.ENOMEM, errno.ESTALE, errno.EACCES]),
        MemoryError(),
        TimeoutError(),
        ImportError("no module named 'decoder'"),
        caused_by(system_error(errno.EIO)),
        RuntimeError(f"DefaultCPUAllocator: Error code 12 ({os.strerror(errno.ENOMEM)})"),
        status(503),
    ],
    ids=repr,
)
def test_a_failure_of_the_system_is_never_skipped_and_its_batch_is_still_owed(error, workers):
    kind = WithGetitems if workers else Made
    loader = ringfeed.DataLoader(kind(6, raising_once(error)), 2, num_workers=workers, on_error="skip")
    batches = iter(loader)
    seen = [next(batches)]
    with pytest.raises(type(error)):
        next(batches)
    assert lists([*seen, *batches]) == [[0, 1], [2, 3], [4, 5]] and not loader.stats().skipped


@pytest.mark.parametrize(
    "error",
    [
        system_error(errno.ENOENT),
        system_error(errno.EINVAL),
        OSError("image file is truncated"),
        caused_by(KeyError()),
        status(404),
    ],
)
def test_a_missing_or_damaged_sample_is_skipped(error):
    assert lists(ringfeed.DataLoader(Made(6, raising_once(error)), 2, on_error="skip")) == [
        [0, 1],
        [2],
        [4, 5],
    ]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_stops_at_a_failure_of_the_system_and_its_state_resumes_there(workers):
    read = raising_once(system_error(errno.EIO))
    loader = ringfeed.DataLoader(
        Streamed(lambda: map(read, range(6))), 2, num_workers=workers, on_error="skip"
    )
    batches = iter(loader)
    next(batches)
    for _ in range(2):
        with pytest.raises(OSError, match="sample 3"):
            next(batches)
    loader.load_state_dict(loader.state_dict())
    assert lists(loader) == [[2, 3], [4, 5]]


class Indexed:
    def __init__(self, read):
        self.read, self.index = read, 0

    def __next__(self):
        self.index += 1
        if self.index > 5:
            raise StopIteration
        return sum(self.read(index) for index in [self.index - 1])


def in_context(read):
    @contextlib.contextmanager
    def opened(index):
        yield read(index)

    def load(index):
        with opened(index) as sample:
            return sample

    return map(load, range(5))


class Pulling:
    def __init__(self, source):
        self.source = source

    def __next__(self):
        return next(self.source)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("bad", [1, 4])
@pytest.mark.parametrize("make", [lambda read: map(read, range(5)), Indexed, in_context])
def test_an_iterator_that_outlives_an_error_skips_that_sample(make, bad, workers):
    loader = ringfeed.DataLoader(
        Streamed(lambda: make(failing(fail, [bad]))), 2, num_workers=workers, on_error="skip"
    )
    with pytest.warns(RuntimeWarning, match=f"sample {bad}"):
        assert list(itertools.chain(*lists(loader))) == [number for number in range(5) if number != bad]


def generator():
    return iter(Shards([5], failing(fail, [1])))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "make",
    [
        generator,
        lambda: itertools.islice(generator(), 5),
        lambda: itertools.chain(generator(), range(3)),
        lambda: Pulling(generator()),
        lambda: itertools.islice(map(failing(fail, [1]), range(5)), 5),
        lambda: Pulling(itertools.islice(map(failing(fail, [1]), range(5)), 5)),
    ],
)
def test_a_skip_never_ends_an_iterable_early(make, workers):
    batches = iter(loader := ringfeed.DataLoader(Streamed(make), 2, num_workers=workers, on_error="skip"))
    for _ in range(2):
        with pytest.raises(KeyError, match=r"(?s)sample 1.*catch the error inside"):
            next(batches)
    assert not loader.stats().skipped


def test_a_bus_error_is_not_put_down_to_the_sample(tmp_path):
    away = tmp_path / "away"
    away.touch()

    def read_mapped_file(index):
        if index == 2 and away.exists():
            os.kill(os.getpid(), signal.SIGBUS)
        return index

    loader = ringfeed.DataLoader(Made(6, read_mapped_file), 3, num_workers=1, on_error="skip")
    batches = iter(loader)
    with pytest.raises(RuntimeError, match=r"SIGBUS 3 times on sample 2.*nothing is skipped"):
        next(batches)
    away.unlink()
    assert lists(batches) == [[0, 1, 2], [3, 4, 5]] and not loader.stats().skipped


def test_the_skip_budget_may_be_endless():
    loader = ringfeed.DataLoader(Made(4, failing(fail, (1, 2))), 4, on_error="skip", max_skipped=math.inf)
    assert lists(loader) == [[0, 3]]
