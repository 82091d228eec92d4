from collections.abc import Callable, Iterable, Sequence
from os import PathLike
from typing import Any, ClassVar, Self, final

import numpy as np
import numpy.typing as npt

__all__ = [
    "DUMP_STACK_SIGNAL",
    "MAX_WORKERS",
    "UNNAMED",
    "VERSION",
    "BatchReader",
    "BatchWriter",
    "Bridge",
    "Charge",
    "Column",
    "DeathReport",
    "Digester",
    "Documents",
    "EnvClient",
    "Held",
    "LoaderMonitor",
    "LockId",
    "Logger",
    "Mixture",
    "NativeBatch",
    "Order",
    "Padding",
    "Part",
    "Picture",
    "Scheduler",
    "Shards",
    "SlotRegistry",
    "Source",
    "Stage",
    "StateSwitch",
    "Step",
    "Stopped",
    "TransformPlan",
    "WorkerGroup",
    "WorkerHandle",
    "advantages",
    "auto_augment_pairs",
    "automatic_workers",
    "charge",
    "collate",
    "command",
    "cores",
    "fetch",
    "gather",
    "has_record_lock",
    "is_junk",
    "memory_budget",
    "pack",
    "recipe_problem",
    "record_opened_files",
    "relay",
    "shared_offsets",
    "source_batch",
    "staged",
    "substitute_places",
    "take_own_offset",
    "thrash_warning",
    "v_trace",
    "wait_for_closed_groups",
    "without_secrets",
]

VERSION: str
DUMP_STACK_SIGNAL: int
"""The signal that a worker gets just before it is killed for passing its deadline."""
MAX_WORKERS: int
UNNAMED: int
"""An item of `UNNAMED + n` is the sample at position `n` of its batch, whose index is no plain number."""

def cores() -> int:
    """The cores that this rank may count on."""

def memory_budget() -> int:
    """The bytes that one loader may spend on more batches ahead, or on more workers."""

def record_opened_files(is_on: bool) -> list[str]:
    """Starts or ends the record of the files that Rust opens for samples. Returns those that it had."""

def automatic_workers(cores: int) -> int:
    """The number that `num_workers="auto"` stands for, on a rank with so many cores."""

@final
class Charge:
    """What a bad sample does to the skip budget."""

    REPEAT: ClassVar[Charge]
    NEW: ClassVar[Charge]
    OVER_BUDGET: ClassVar[Charge]

def charge(was_skipped: bool, spent: int, budget: float) -> Charge:
    """The charge for a bad sample, when `spent` different ones have been skipped."""

def substitute_places(is_good: list[bool]) -> list[tuple[int, int]]:
    """Each bad place of a batch, with the good one whose sample stands in. Empty if none is good."""

def collate(samples: list[Any], fallback: Callable[[Any], Any], wrap: Callable[[Any], Any] | None) -> Any:
    """Collates `samples` in this process, as `BatchWriter.collate` and `BatchReader.open` would."""

def command(arguments: list[str]) -> int:
    """Runs the `ringfeed` command, and returns its exit status."""

def fetch(
    dataset: Any, indices: list[Any], samples: list[Any], worker: WorkerHandle | None
) -> tuple[float, int]:
    """Appends the samples that `samples` still lacks. Returns the slowest one's seconds and position."""

@final
class Stage:
    """A part of the loader's work, whose time `ringfeed top` shows."""

    SAMPLER: ClassVar[Stage]
    START: ClassVar[Stage]
    TRANSFORM: ClassVar[Stage]

def staged(stage: Stage, call: Callable[..., Any], /, *arguments: Any) -> Any:
    """Returns `call(*arguments)`, and counts its time under `stage`."""

@final
class LoaderMonitor:
    """The trainer's entry on the board of an epoch's workers, or on one of its own."""

    def __new__(cls, group: WorkerGroup | None, remedies: list[str] = ...) -> Self: ...
    def with_timer(self, peek: Callable[[], Any], end: object) -> Any:
        """Returns `peek()`. Records its stages, and counts its result as a batch unless that is `end`."""

def relay(order: bytes, main: Callable[[WorkerHandle], None]) -> None:
    """Does `WorkerGroup.fork` for a group in another process, and exits when the supervisor does."""

def shared_offsets() -> list[int]:
    """The readable descriptors whose offset workers would start by sharing."""

def has_record_lock(descriptor: int) -> bool:
    """Whether this process has locked the file as `lockf` does. Closing a descriptor of it undoes that."""

def take_own_offset(descriptor: int) -> None:
    """Opens the descriptor's file again, under the same number."""

def wait_for_closed_groups() -> None:
    """Waits for the workers that were still busy when their pools were closed."""

@final
class LockId:
    """Names a lock alike in all processes. Its reports do nothing outside a worker."""

    @staticmethod
    def of_semaphore(address: int) -> LockId | None: ...
    @staticmethod
    def remote(name: str) -> LockId: ...
    def report_held(self, is_held: bool) -> None: ...
    def report_awaited(self, is_awaited: bool) -> None: ...

class Stopped(BaseException):
    """Ends a worker's job, because the pool is closing."""

@final
class BatchWriter:
    """A batch that is ready to be written to a slot."""

    @staticmethod
    def of(batch: Any, dumps: Callable[[list[Any]], tuple[bytes, list[npt.NDArray[Any]]]]) -> BatchWriter: ...
    @staticmethod
    def collate(
        samples: list[Any],
        tensor: type | None,
        fallback: Callable[[Any], Any],
        dumps: Callable[[list[Any]], tuple[bytes, list[npt.NDArray[Any]]]],
    ) -> BatchWriter:
        """The writer of `fallback(samples)`, where `fallback` is `default_collate`."""

@final
class Digester:
    """Hashes values, with the same 63-bit result in every process.

    `simplify` is given each object of an unknown type, and the number of such objects that it lies in. It
    returns a value that stands for the object.
    """

    def __new__(cls, tensor: type | None, simplify: Callable[[Any, int], Any]) -> Self: ...
    def digest(self, value: Any, before: int = 0) -> int:
        """The hash of `value`, chained to the one before."""

    def digest_each(self, values: list[Any], chain: int, sum: int) -> tuple[int, int]:
        """Extends two hashes by `values`. The first depends on their order, and the second does not."""

def without_secrets(path: str) -> str:
    """A URL without its query and its password, or any other path as it is."""

def thrash_warning(sources: list[Source], open_share: float | None) -> str | None:
    """A warning if the cache cannot hold `sources`, or the share of them that is open at a time."""

def is_junk(name: str) -> bool:
    """Whether a file or folder of this name was left by a tool."""

def recipe_problem(recipe: str) -> str | None:
    """Why a transform cannot work on any image, if it cannot."""

def auto_augment_pairs(name: str) -> str | None:
    """The table of AutoAugment's policy of this name as JSON, if there is one."""

@final
class TransformPlan:
    """What a transform does to an image of one size under one seed."""

    def __new__(cls, recipe: str, height: int, width: int, seed: int) -> Self: ...
    @property
    def size(self) -> tuple[int, int]:
        """The result's height and width."""

    def pixels(self, rgb: npt.NDArray[np.uint8]) -> npt.NDArray[Any]:
        """`rgb` has the shape (height, width, 3)."""

    def floats(self, planes: npt.NDArray[np.float32]) -> npt.NDArray[np.float32]:
        """The result for an image whose channels come first, flat as `planes` is."""

    def mask(
        self, planes: npt.NDArray[np.uint8], height: int, width: int, element: int
    ) -> tuple[npt.NDArray[np.uint8], tuple[int, int]]:
        """The bytes and the size of the result, for the bytes of a mask with values of `element` bytes."""

    def boxes(self, boxes: list[list[float]], role: str) -> list[list[float]]: ...

@final
class Documents:
    """Documents of token ids in the cache."""

    @staticmethod
    def of_text(
        paths: list[str],
        options: tuple[str | None, str, str | None, bool, object],
        key: bytes,
        engines: Callable[[], tuple[str | None, bool, Callable[[list[str]], Any] | None, list[str]]] | None,
        reports: tuple[Callable[[int, int], None], Callable[[str], None]],
    ) -> Documents | None:
        """Tokenises what the cache lacks. Without `engines`, it gives None if the cache lacks anything.

        `options` are the column, "line", "file" or "conversation", the split, whether bad lines are skipped,
        and the storage. `engines` gives a `tokenizer.json`, whether special tokens are split, the
        user's own function, which gives ids or a problem for each text, and texts to compare the two on.
        `reports` are told the bytes that are done and their total, and each warning.
        """

    @staticmethod
    def of_sequences(
        sequences: Iterable[tuple[npt.NDArray[np.int64], npt.NDArray[np.int64] | None]],
        rows: tuple[int, bool, int | None, str | None],
    ) -> Documents:
        """Copies ids and their labels into the cache, to be given to `pack` with the same `rows`."""

    @staticmethod
    def find_sequences(digest: int, cache: str | None) -> Documents | None: ...
    def source(self) -> Source: ...
    def digest(self) -> int: ...
    def skipped(self) -> int: ...
    def lengths(self) -> npt.NDArray[np.int64]: ...

def pack(
    data: Documents | tuple[list[str], str | None, str | None, object],
    rows: tuple[int, bool, int | None, str | None],
) -> tuple[Source, int]:
    """Packs documents, or token files with their split, dtype and storage. Gives rows and a token count.

    `rows` are a row's length, whether the packing is best-fit, the end token, and the cache's folder.
    """

@final
class Source:
    """The index of a data set, and how its cells are read. Rows must be in range."""

    def __new__(
        cls,
        format: str,
        paths: list[str],
        choice: tuple[str | None, list[str] | None, int | None],
        windows: tuple[str | None, int, int] | None,
        storage: object,
        say: Callable[[str], None],
    ) -> Self:
        """`choice` is the split, the columns and the lists' length; `windows` a dtype, length and stride."""

    @staticmethod
    def listed(
        paths: bytes, labels: tuple[str, Sequence[int], bytes] | None, classes: list[str], storage: object
    ) -> Source:
        """A zero byte ends each path. The labels are an array's type, shape and bytes."""

    def with_options(
        self,
        transform: str,
        exif_rotate: bool | None,
        cache: int,
        settings: tuple[list[tuple[str, int]], list[tuple[str, float]], list[tuple[str, str]]],
    ) -> Source:
        """`settings` are some columns' lengths, padding values and roles."""

    def __len__(self) -> int: ...
    def remote_versions(self) -> int | None:
        """A hash of the versions of its remote files, unless each sample has its own."""

    def may_wait(self) -> bool:
        """Whether any of its files is read through the cache."""

    def fetch_ahead(self, rows: list[int], batches: int) -> None:
        """Starts to fetch these rows, which are one of so many `batches` in flight, on other threads."""

    def fields(self) -> list[tuple[str, str, list[str], str | None, bool, bool, bool, bool, bool]]:
        """What a `Field` holds, for each."""

    def file(self, row: int) -> str:
        """The path of a row of image files."""

    def warnings(self, allow_empty: bool) -> list[str]:
        """What is probably a mistake in the data. With `allow_empty`, a class with no images is none."""

    def describe(self, row: int) -> str: ...
    def fingerprint(self) -> int: ...
    def content_digest(self) -> int:
        """63 bits that identify the data as it was when it was opened, wherever its files are."""

    def value(self, row: int, field: int, seed: int) -> Any:
        """An array, a string, bytes, lists and dicts, or None."""

    def labels(self, field: int) -> list[int]:
        """All of a field of single int64 values."""

    def has_blocks(self, is_local: bool) -> bool:
        """Whether the rows are shuffled in blocks, or with `is_local`, whether they were in version 1."""

    def order(
        self, seed: int, epoch: int, is_local: bool, positions: Sequence[int]
    ) -> npt.NDArray[np.uint64]:
        """The rows at these positions of a shuffle that is fast in any case."""

@final
class Order:
    """A shuffle that computes the index at any position of any epoch."""

    def __new__(cls, len: int) -> Self: ...
    @staticmethod
    def of_source(source: Source) -> Order: ...
    def __len__(self) -> int: ...
    def indices(self, seed: int, epoch: int, positions: tuple[int, int, int]) -> npt.NDArray[np.uint64]:
        """The indices at `range(*positions)`. Past the epoch's end, it starts again."""

@final
class Shards:
    """How a data set's samples lie in shards. A part or a source that has none is None."""

    @staticmethod
    def of_source(source: Source, count: int) -> Shards | None:
        """Also prepares `source` for being read from `count` shards in turn."""

    @staticmethod
    def joined(parts: list[Shards | None]) -> Shards | None: ...
    @staticmethod
    def mixed(mixture: Mixture, sources: list[Shards | None]) -> Shards | None: ...
    def of_indices(self, indices: list[int]) -> Shards: ...
    def of_range(self, start: int, stop: int, step: int) -> Shards: ...
    def digest(self) -> int: ...
    def open_share(self, count: int) -> float:
        """The share of the shards that is open while `count` are mixed at a time."""

    def order(self, count: int) -> Order:
        """The shuffle that mixes `count` shards at a time."""

@final
class Mixture:
    """The map from the indices of a `Mix` to those of its sources."""

    def __new__(
        cls, sources: list[Order], weights: list[float] | None, len: int | None, seed: int
    ) -> Self: ...
    def __len__(self) -> int: ...
    def order(self) -> Order: ...
    def counts(self) -> list[int]: ...
    def passes(self) -> list[float]: ...
    def digest(self) -> int: ...
    def locate(self, index: int) -> tuple[int, int]:
        """The number of the sample's source, and its index there."""

    def locate_all(self, indices: Sequence[int]) -> tuple[list[int], list[int]]: ...

@final
class Padding:
    """How `PadCollator` pads. `fallback` is `default_collate`, for the columns that are no sequences."""

    def __new__(cls, values: dict[str, Any], multiple: int, is_left: bool, makes_labels: bool) -> Self: ...
    def writer(
        self, columns: dict[str, list[Any]], fallback: Callable[[Any], Any], dumps: _Dumps
    ) -> BatchWriter: ...
    def collate(
        self, columns: dict[str, list[Any]], fallback: Callable[[Any], Any], wrap: Callable[[Any], Any] | None
    ) -> dict[str, Any]: ...

@final
class NativeBatch:
    """A batch that Rust is yet to read."""

    @property
    def writer(self) -> BatchWriter: ...
    def read_here(self, wrap: Callable[[Any], Any] | None) -> tuple[Any, tuple[float, int]] | None:
        """The batch, and its slowest sample's seconds and position. None if a sample cannot be read."""

    def torch_state(self) -> npt.NDArray[np.uint8] | None:
        """The state of torch's generator after the batch's draws, if `gather` was given one."""

_Dumps = Callable[[list[Any]], tuple[bytes, list[npt.NDArray[Any]]]]

def source_batch(
    sources: list[Source], rows: Sequence[int], seeds: list[int], form: str, dumps: _Dumps
) -> NativeBatch | None:
    """The batch of a row of each source, or of rows of one. None if it has to be made sample by sample."""

def gather(
    parts: list[Part],
    rows: list[Any],
    state: npt.NDArray[np.uint8] | None,
    seeds: list[int] | None,
    fallback: Callable[[Any], Any],
    dumps: _Dumps,
) -> NativeBatch | None:
    """The default batch of a row of each part, or of rows of one. None if it has to be made sample by sample.

    Random steps draw from torch's `state`, or as if torch were seeded with each sample's own among `seeds`.
    `fallback` is `default_collate`.
    """

@final
class Part:
    """A data set, or a piece of one, whose samples are tuples of its columns, or with `keys` dicts."""

    def __new__(cls, columns: list[Column], keys: list[str] | None = None) -> Part: ...

@final
class Column:
    """One value of every sample. Only one column of a part may have steps."""

    @staticmethod
    def of_items(items: Any) -> Column: ...
    @staticmethod
    def of_ints(items: Any) -> Column:
        """The items of a list, as long as each is an `int`."""

    @staticmethod
    def of_seconds(pairs: Any) -> Column:
        """The second item of each pair in a list."""

    @staticmethod
    def of_rows(array: npt.NDArray[Any], dtype: np.dtype[Any]) -> Column:
        """The rows of an array, as `dtype`. Raises ValueError for a cast that Rust does not make."""

    @staticmethod
    def of_images(array: npt.NDArray[Any], is_planar: bool, steps: list[Step], is_exact: bool) -> Column:
        """The rows of an array of bytes, as Pillow images that go through `steps`."""

    @staticmethod
    def of_files(
        samples: Any, load: Callable[[Any], Picture | None], most_pixels: int, steps: list[Step]
    ) -> Column:
        """The files that the first items of `samples` name. `load` reads all but ordinary JPEGs."""

@final
class Step:
    """A step of a transform, from the JSON of the crate's `Step`. Raises ValueError if it is invalid."""

    def __new__(cls, description: str) -> Step: ...
    @property
    def is_random(self) -> bool: ...

@final
class Held:
    """How torchvision or timm would hold an image."""

    PILLOW: ClassVar[Held]
    TENSOR: ClassVar[Held]
    IMAGE_TENSOR: ClassVar[Held]
    ARRAY: ClassVar[Held]

@final
class Picture:
    """An image, and what is yet to be done to it.

    A method gives a new picture, or None if Rust cannot do that.
    Sizes are heights and widths, and filters are Pillow's numbers.
    """

    @staticmethod
    def of_file(file: bytes, channels: int) -> Picture | None:
        """The picture of a JPEG or a PNG for which Rust has Pillow's pixels."""

    @staticmethod
    def blank(size: tuple[int, int], channels: int, held: Held, is_interleaved: bool) -> Picture | None:
        """A picture with no pixels yet. An interleaved tensor has its channels last in memory."""

    def needed_box(self) -> tuple[int, int, int, int] | None:
        """The left, top, right and bottom of the part of a blank picture's image that its steps need."""

    def filled(self, pixels: npt.NDArray[Any]) -> Picture:
        """A blank picture with the bytes of its `needed_box`, of the shape (1 or 3, height, width)."""

    @property
    def has_steps(self) -> bool: ...
    @property
    def has_channels_last(self) -> bool:
        """Whether `render` gives the shape (height, width, channels)."""

    @property
    def size(self) -> tuple[int, int]: ...
    @property
    def channels(self) -> int: ...
    @property
    def held(self) -> Held: ...
    def after(
        self, steps: list[Step], state: npt.NDArray[np.uint8] | None
    ) -> tuple[Picture, int, str | None]:
        """The picture after as many of `steps` as Rust can do, their number, and why it cannot do the next.

        Their draws change torch's `state` in place.
        """

    def cropped(self, corner: tuple[int, int], size: tuple[int, int]) -> Picture | None: ...
    def resized(self, size: tuple[int, int], filter: int) -> Picture | None: ...
    def mirrored(self, transposes: bool, horizontally: bool, vertically: bool) -> Picture | None: ...
    def warped(
        self, size: tuple[int, int], matrix: Sequence[float], filter: int, fill: Sequence[int]
    ) -> Picture | None: ...
    def looked_up(self, tables: bytes) -> Picture | None: ...
    def enhanced(self, quality: str, factor: float) -> Picture | None:
        """As by the class of `PIL.ImageEnhance` that `quality` names in lower case."""

    def settled(self) -> Picture | None:
        """The same picture with all its steps done. None if its file is damaged."""

    def render(self) -> npt.NDArray[Any] | None:
        """The pixels, or None if its file is damaged."""

    def file(self) -> bytes | None:
        """The JPEG, if its decoding was put off."""

    def set_decoded(self, pixels: npt.NDArray[Any]) -> None:
        """Gives all pictures of the same file its pixels, in place of Rust's decoding."""

@final
class BatchReader:
    """A batch as it arrives."""

    def __new__(
        cls, structure: bytes, pickle: bytes | None, note: bytes, arrays: list[npt.NDArray[Any]]
    ) -> Self:
        """Puts together what `parts` has given, which may have been on another machine."""

    def parts(self) -> tuple[bytes, bytes | None, bytes, list[npt.NDArray[Any]]]: ...
    @property
    def note(self) -> bytes: ...
    def arrays(self) -> list[npt.NDArray[Any]]:
        """The arrays of a job's result, whose pickle is the note."""

    def open(
        self,
        wrap: Callable[[Any], Any] | None,
        loads: Callable[[bytes, list[npt.NDArray[Any]]], Any],
        registry: SlotRegistry | None = None,
    ) -> Any:
        """Builds the batch. `wrap` turns the arrays that `BatchWriter.collate` stacked into tensors.

        With a `registry`, the fields that stay in the slot are pinned, if CUDA agrees.
        """

@final
class SlotRegistry:
    """Registers slots with the CUDA driver in `library`. It stays for the rest of the process."""

    def __new__(cls, library: str) -> Self: ...

@final
class DeathReport:
    """A job that kept killing its workers."""

    def __new__(
        cls, story: str, item: int | None, is_bad_item: bool, is_timeout: bool, stack: str | None
    ) -> Self: ...
    @property
    def story(self) -> str:
        """A sentence with `{place}` in it."""

    @property
    def item(self) -> int | None: ...
    @property
    def is_bad_item(self) -> bool:
        """False if the kills may have come from outside."""

    @property
    def is_timeout(self) -> bool: ...
    @property
    def stack(self) -> str | None: ...

@final
class WorkerHandle:
    """A worker's side of its group."""

    number: int
    """Its place in the group, unless it has been given its place among the workers of several machines."""

    def begin(self, item: int | None) -> None:
        """Starts the deadline anew, and puts a crash from now on down to `item`. May raise `Stopped`."""

    def serve_batches(self, work: Callable[[bytes], tuple[Any, ...]], crash_stack: str | None) -> None:
        """Calls `work` for each job until the group closes. It returns a `BatchWriter` and a note.

        `work` may instead return a `NativeBatch`, its indices and a function. The batch is then read into the
        slot. The function gets the slowest sample, or None if one failed, and returns the writer and note.
        `crash_stack` becomes a `DeathReport.stack`.
        """

    def serve_jobs(
        self, work: Callable[[bytes, list[npt.NDArray[Any]]], object], crash_stack: str | None
    ) -> None:
        """Does the jobs of a `Scheduler`. `work` says whether the job failed, and gives its result."""

    def serve_envs(self, envs: Any, crash_stack: str | None) -> None:
        """Does the jobs of an `EnvClient` with `envs`, which is an `_env.worker.PythonEnvs`."""

@final
class WorkerGroup:
    """A supervisor, its workers and a dispatcher. At most `window` jobs may be uncollected."""

    @staticmethod
    def prefetchers(
        workers: tuple[int, int], window: tuple[int, int], timeout: float, *, is_listed: bool = True
    ) -> WorkerGroup:
        """Each pair is the number at first and at most. `top` finds a group that `is_listed`."""

    @staticmethod
    def environments(workers: int, depth: int, timeout: float) -> WorkerGroup:
        """Each worker may have `depth` jobs at a time."""

    @staticmethod
    def jobs(workers: tuple[int, int], timeout: float, *, is_listed: bool = True) -> WorkerGroup:
        """The pair is the number to start with, and what it may be raised to."""

    def fork(self, main: Callable[[WorkerHandle], None]) -> None:
        """Starts the workers. Each, and each replacement, is a copy of this process as it is now."""

    def worker(self, number: int) -> WorkerHandle:
        """The handle for a thread that takes a worker's place."""

    def relay_order(self) -> bytes:
        """What `relay` needs."""

    def adopt_relay(self, relay: int) -> None:
        """Watches the process that calls `relay`."""

    def submit(self, key: int, worker: int | None, job: bytes) -> None:
        """Adds a job for one worker, or for any. Does nothing if `key` is under way already."""

    def collect(
        self,
        ready: dict[int, BatchReader | DeathReport | Exception],
        should_wait: bool,
        limit: float | None = None,
    ) -> str | None:
        """Moves finished jobs to `ready`, after one wait of at most `limit` seconds. Returns any warning."""

    @property
    def largest_result(self) -> int:
        """The bytes of the largest batch that has been collected."""

    def rebalance(self) -> None:
        """Gives idle workers the jobs that wait behind another."""

    def set_window(self, window: int) -> None:
        """Sets how many jobs the group keeps slots for."""

    def use_workers(self, count: int) -> None:
        """Has the first `count` workers take the jobs for any worker. It starts more, or parks the others."""

    def renew_workers(self) -> bool:
        """Forgets every job, and replaces each worker. Call it until it returns true."""

    def wake(self) -> None:
        """Ends the wait of `collect` in another thread, or else its next wait."""

    def clear(self) -> None:
        """Forgets every job."""

    def is_usable(self) -> bool: ...
    def pids(self) -> list[int | None]: ...
    def restarts(self) -> int: ...
    def close(self) -> None: ...

@final
class Scheduler:
    """Takes over a started group, for jobs that are retried and backed up. One thread must tend it."""

    def __new__(cls, group: WorkerGroup, retries: int, backups: bool) -> Self: ...
    def wants_more(self) -> bool: ...
    def submit(
        self, job: int, pickle: bytes, arrays: list[npt.NDArray[Any]], serials: list[int] = ...
    ) -> None:
        """The arrays must be contiguous. Equal `serials`, unless empty, always mean equal arrays."""

    def inherit(self, job: int, deaths: list[str]) -> None:
        """Counts deaths against the retries of a job that was just submitted as the rest of a chunk."""

    def tend(self, turn: Callable[[list[tuple[int, Any]], list[str]], bool]) -> None:
        """Calls `turn` with the jobs that have ended and the warnings, until it returns False.

        A job ends with a pickle, a `BatchReader`, an exception, or its saved results and its deaths.
        """

    def wake(self) -> None:
        """Makes `tend` take another turn."""

    def cancel(self, job: int) -> bool: ...
    def abort(self, job: int) -> None:
        """Drops a job without a result, and kills the worker that is on it."""

    def use_workers(self, count: int) -> None: ...
    def is_running(self, job: int) -> bool: ...
    def status(self) -> tuple[int, int, int, list[tuple[int, float, float]]]:
        """The jobs in flight, the retries, the backups, and each worker's jobs, median and p95."""

    def close(self) -> None: ...

@final
class Bridge:
    """The crate's, whose builder has the same options."""

    def __new__(cls, options: Any, warn: Callable[[str], None]) -> Self: ...
    def connect(self, checkpoints: list[int]) -> int: ...
    def start(self) -> int: ...
    def send(self, name: str, array: npt.NDArray[Any], is_bfloat16: bool) -> None:
        """NumPy has no bfloat16, so those travel as its int16."""

    def receive(self, name: str) -> tuple[npt.NDArray[Any], bool]: ...
    def commit(self) -> None: ...
    def announce(self, block: str) -> bool: ...
    def next_block(self) -> str | None: ...
    def prefetch(self, iteration: int, sample_ids: list[int]) -> None: ...
    def terminate(self) -> None: ...
    def close(self) -> None: ...

@final
class Logger:
    """The logger's process, and the ring that leads to it."""

    def __new__(cls, folder: str | PathLike[str]) -> Self: ...
    def scalars(self, values: list[tuple[str, float]], step: int) -> None: ...
    def blocked(self, is_blocked: bool) -> None:
        """Tells the status board whether the program waits for its sinks."""

    def text(self, name: str, text: str, step: int) -> None: ...
    def image(self, name: str, pixels: npt.NDArray[np.uint8], step: int) -> None: ...
    def histogram(self, name: str, values: npt.NDArray[np.floating[Any]], step: int) -> None: ...
    def flush(self) -> bool:
        """Returns false if the logger has not answered for some seconds."""

    def notice(self) -> str | None: ...
    def finish(self) -> None: ...

_Flags = npt.NDArray[np.bool_]
_Steps = tuple[list[float], list[float], list[float], list[bool], list[bool]]

@final
class EnvClient:
    """Environments in workers. `reset`, `call` and `step` start a job, and need the last one to be done."""

    def __new__(cls, group: WorkerGroup, envs: int, mode: str, restarts: bool, depth: int) -> Self:
        """Takes over a started group of that `depth`. `mode` is the value of an `AutoresetMode`."""

    @staticmethod
    def built_in(
        id: str, envs: int, workers: int, mode: str, restarts: bool, time_limit: int | None
    ) -> tuple[EnvClient, str]:
        """Also returns the id as Gymnasium spells it."""

    def observe(self, size: int) -> None:
        """Sets the bytes of an observation."""

    def set_mode(self, mode: str) -> None:
        """Changes the autoreset mode, before the first reset."""

    def set_up(self, setup: bytes) -> None:
        """Sets what `PythonEnvs.found` gets."""

    def reset(self, mask: list[bool], seeds: list[int | None], message: bytes) -> None: ...
    def call(self, mask: list[bool], message: bytes) -> None: ...
    def step(self, actions: npt.NDArray[Any], message: bytes) -> None: ...
    def send(self, envs: npt.NDArray[np.int64], actions: npt.NDArray[Any], message: bytes) -> None:
        """Starts a step of environments that have no job, whatever the others do."""

    def take(
        self, count: int, out: npt.NDArray[Any]
    ) -> tuple[npt.NDArray[np.int32], tuple[npt.NDArray[np.float64], _Flags, _Flags, _Flags | None]]:
        """Takes the first `count` ready environments in order of number, and copies out their observations.

        Returns their numbers, and their part of `outcomes`.
        """

    def shares(self) -> list[tuple[int, int]]:
        """Each worker's first environment, and the one after its last."""

    def is_idle(self) -> bool: ...
    def wait(
        self, limit: float | None, count: int | None = None
    ) -> tuple[bool, tuple[list[bytes], list[str], tuple[str, int | None] | None]]:
        """Waits briefly, and at most `limit` seconds. With a `count`, so many ready environments are enough.

        Returns whether the job is done, its notes, any warnings, and its failure's text and environment.
        """

    def plain_step(
        self, out: npt.NDArray[Any]
    ) -> tuple[npt.NDArray[np.float64], _Flags, _Flags, None] | None:
        """Waits briefly. If the job is done with nothing to report, it is `observations` and `outcomes`."""

    def observations(self, out: npt.NDArray[Any]) -> None: ...
    def last(self, env: int, out: npt.NDArray[Any]) -> None:
        """Copies the last observation of an episode that was reset at once."""

    def outcomes(self) -> tuple[npt.NDArray[np.float64], _Flags, _Flags, _Flags | None]:
        """Rewards, terminations, truncations, and faults if there are any."""

    def restarts(self) -> int: ...
    def terminate(self) -> None:
        """Stops the workers, and kills those that are in the middle of a job."""

    def close(self) -> None: ...

@final
class StateSwitch:
    """Keeps a copy of the global generators' states for each environment."""

    def __new__(cls) -> Self: ...
    @property
    def current(self) -> int | None:
        """The environment whose state is live."""

    def add_memory(self, live: npt.NDArray[np.uint8]) -> None: ...
    def add_property(self, get: Callable[[], Any], set: Callable[[Any], object]) -> None: ...
    def switch(self, env: int) -> None:
        """Saves the live state, and loads that of `env` if it has one."""

def advantages(steps: _Steps, width: int, gamma: float, decay: float) -> list[float]: ...
def v_trace(
    steps: _Steps, width: int, gamma: float, ratios: list[float]
) -> tuple[list[float], list[float]]: ...
