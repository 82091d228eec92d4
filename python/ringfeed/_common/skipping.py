"""Which errors `on_error="skip"` may pass over."""

import contextlib
import errno
import gc
import inspect
import os
import traceback
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

# With any other number, the operating system speaks of the machine and not of the sample. A reader gets
# EINVAL when a damaged file sends it to a place that cannot be.
_OF_THE_SAMPLE = {errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.EINVAL}
# Libraries in C++, such as torch, report these as a RuntimeError with no number. The system's own text in
# it is all that keeps a full disk from being skipped as a bad sample.
_OF_THE_SYSTEM = errno.EMFILE, errno.ENFILE, errno.EIO, errno.ENOMEM, errno.ESTALE, errno.ENOSPC, errno.EACCES
_SYSTEM_TEXTS = list(map(os.strerror, _OF_THE_SYSTEM))
_NO_FILE = os.strerror(errno.ENOENT)
_NOT_THE_SAMPLES = (MemoryError, ConnectionError, TimeoutError, PermissionError, ImportError, NameError)
_SEQUENCES: list[Any] = [[], (), range(0), {}, {}.values(), {}.items()]
_SEQUENCE_ITERATORS = {type(iter(sequence)) for sequence in _SEQUENCES}


def is_samples_fault(error: BaseException) -> bool:
    """Whether the sample is damaged or missing, as far as the error and its causes tell."""
    try:
        os.close(os.open(os.devnull, os.O_RDONLY))
    except OSError:
        # No descriptor is left, which torchvision, for one, does not say.
        return False
    chain = _chain(error)
    for effect, cause in zip([None, *chain], chain, strict=False):
        # An error that was only being handled may be a failed import with a fallback.
        is_handled_import = effect is not None and isinstance(cause, ImportError) and effect.__cause__ is None
        if _is_of_the_system(cause) and not is_handled_import:
            return False
    return True


def lacks_file(error: BaseException) -> bool:
    """Whether the error or one of its causes says that a file is not there."""
    return any(
        isinstance(cause, FileNotFoundError) or (isinstance(cause, RuntimeError) and _NO_FILE in str(cause))
        for cause in _chain(error)
    )


def _chain(error: BaseException) -> list[BaseException]:
    """The error and its causes."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) is not None:
        if any(cause is other for other in chain):
            break
        chain.append(cause)
    return chain


def _is_of_the_system(error: BaseException) -> bool:
    if isinstance(error, _NOT_THE_SAMPLES):
        return True
    if isinstance(error, OSError) and error.errno in errno.errorcode:
        return error.errno not in _OF_THE_SAMPLE
    if isinstance(error, RuntimeError | OSError) and any(text in str(error) for text in _SYSTEM_TEXTS):
        return True
    # The errors of urllib and aiohttp have a status, and those of requests and httpx a response with one.
    status = getattr(error, "status", None) or getattr(getattr(error, "response", None), "status_code", None)
    return isinstance(status, int) and status >= 400 and status not in (404, 410)


def has_ended_a_generator(error: BaseException) -> bool:
    """Whether the error came out of a generator that may have had more to give, and now cannot."""
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    for caller, code in pairwise(codes):
        # An expression such as `sum(int(word) for word in line)` was made for this sample alone.
        is_own_expression = code.co_name == "<genexpr>" and code in caller.co_consts
        is_context = caller.co_filename == contextlib.contextmanager.__code__.co_filename
        if code.co_flags & inspect.CO_GENERATOR and not (is_own_expression or is_context):
            return True
    return False


def outlives_errors(iterator: Any, depth: int = 0) -> bool:
    """Whether `iterator` is sure to go on after an error, so that its end just after one is its real end.

    `itertools.islice` and many readers of files end for good with their first error.
    """
    if type(iterator) in _SEQUENCE_ITERATORS:
        return True
    if type(iterator) in (map, filter, enumerate):
        parts = gc.get_referents(iterator)
        parts += [item for part in parts if type(part) is tuple for item in part]
    elif inspect.isfunction(getattr(type(iterator), "__next__", None)):
        parts = list(getattr(iterator, "__dict__", {}).values())
    else:
        return False
    inner = [part for part in parts if isinstance(part, Iterator) and part is not iterator]
    return depth < 8 and all(outlives_errors(part, depth + 1) for part in inner)
