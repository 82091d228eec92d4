"""`Logger`: metrics, text and images, written by a process of their own."""

import operator
import os
from collections.abc import Iterable, Mapping
from multiprocessing import util
from typing import Any, Literal, Self, SupportsFloat, SupportsIndex

import numpy as np
import numpy.typing as npt

from .. import _native
from .._common.public import public
from .._common.warning import warn
from .sinks import Sink, SinkQueue


@public
class Logger:
    """Writes `metrics.jsonl`, TensorBoard events and a text log, from a process of its own.

    Each call copies its arguments to shared memory and returns. They are written even if the program is
    killed then.

    Args:
        folder: Where the files go. Files that are there already are added to, and TensorBoard shows the new
            steps in place of the old.
        sinks: Functions that are each called with a dict of scalars and their step, on a thread of this
            process.

    Example:
        >>> with ringfeed.Logger("runs/first", sinks=[print]) as logger:
        ...     logger.scalars({"loss": 0.5, "accuracy": 0.75}, step=10)
        {'loss': 0.5, 'accuracy': 0.75} 10
    """

    def __init__(self, folder: str | os.PathLike[str], *, sinks: Iterable[Sink] = ()) -> None:
        if not all(map(callable, sinks := list(sinks))):
            raise TypeError("a sink must be callable, with the values and the step")
        os.makedirs(folder, exist_ok=True)
        self._logger = _native.Logger(os.path.abspath(folder))
        self._sink_queue = SinkQueue(sinks, self._logger.blocked) if sinks else None
        # Unlike atexit's, this runs in a process that multiprocessing has started too.
        self._finish = util.Finalize(self, _finish, (self._logger, self._sink_queue), exitpriority=0)

    def scalar(self, name: str, value: SupportsFloat, step: SupportsIndex) -> None:
        """Logs the number `value` under `name`, at `step`."""
        self.scalars({name: value}, step)

    def scalars(self, values: Mapping[str, SupportsFloat], step: SupportsIndex) -> None:
        """Logs `values`, a dict of names and numbers, at `step`. They make one line of `metrics.jsonl`."""
        numbers, step = [(name, _number(value)) for name, value in values.items()], _step(step)
        self._logger.scalars(numbers, step)
        if self._sink_queue:
            self._sink_queue.put(numbers, step)

    def text(self, name: str, text: str, step: SupportsIndex) -> None:
        """Logs `text` under `name`, at `step`, to TensorBoard and to the text log."""
        self._logger.text(name, text, _step(step))

    def image(
        self, name: str, image: Any, step: SupportsIndex, *, layout: Literal["CHW", "HWC"] | None = None
    ) -> None:
        """Logs an image to TensorBoard.

        Args:
            name: The image's name.
            image: An array or a tensor with 1, 3 or 4 channels, of integers up to 255 or floats up to 1.
            step: The training step.
            layout: "CHW" or "HWC". It is needed only if both the first and last axis could be channels.
        """
        pixels = _channels_last(name, _array(image), layout)
        if pixels.dtype != np.uint8:
            scale = 1 if pixels.dtype.kind in "iu" else 255
            pixels = np.nan_to_num(pixels * np.float32(scale), copy=False).clip(0, 255).round()
        self._logger.image(name, np.ascontiguousarray(pixels, np.uint8), _step(step))

    def histogram(self, name: str, values: Any, step: SupportsIndex) -> None:
        """Logs the distribution of the finite `values` of an array or a tensor under `name`, at `step`."""
        array = _array(values)
        kind = np.float32 if array.dtype == np.float32 else np.float64
        self._logger.histogram(name, np.require(array, kind, ["C", "A"]).reshape(-1), _step(step))

    def flush(self) -> None:
        """Returns once all that was logged is on the disk, and the sinks have had it."""
        if self._sink_queue:
            self._sink_queue.flush()
        is_done = False
        while not is_done:
            is_done = self._logger.flush()
            while notice := self._logger.notice():
                warn(notice)

    def finish(self) -> None:
        """Writes what is left, and ends the logger's process. That also happens at exit.

        Raises:
            OSError: The disk is full. The logger stays open.
        """
        self._logger.finish()
        self._finish()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.finish()


def _finish(logger: _native.Logger, sink_queue: SinkQueue | None) -> None:
    try:
        logger.finish()
    finally:
        if sink_queue:
            sink_queue.finish()


def _step(step: SupportsIndex) -> int:
    if not hasattr(step, "__index__") or not 0 <= (number := operator.index(step)) < 2**63:
        raise ValueError(f"a step must be an integer that is not negative, but got {step!r}")
    return number


def _number(value: Any) -> float:
    return float(value.item() if hasattr(value, "item") else value)


def _array(value: Any) -> npt.NDArray[Any]:
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        # NumPy has no bfloat16.
        value = (value.float() if value.is_floating_point() and value.element_size() < 4 else value).numpy()
    if (array := np.asarray(value)).dtype.kind not in "biuf":
        raise TypeError(f"expected an array or a tensor of real numbers, but got {type(value).__name__}")
    return array


def _channels_last(name: str, pixels: npt.NDArray[Any], layout: str | None) -> npt.NDArray[Any]:
    if pixels.ndim == 2 and pixels.size:
        return pixels[:, :, None]
    axes = {"CHW": 0, "HWC": 2} if pixels.ndim == 3 and pixels.size else {}
    fits = [axis for own, axis in axes.items() if layout in (None, own) and pixels.shape[axis] in (1, 3, 4)]
    if len(fits) == 2:
        raise ValueError(f'image {name!r} of shape {pixels.shape} is ambiguous; pass layout="CHW" or "HWC"')
    if not fits:
        raise ValueError(
            f"image {name!r} has shape {pixels.shape}; it must be HW, CHW or HWC, with C of 1, 3 or 4"
        )
    return np.moveaxis(pixels, fits[0], 2)
