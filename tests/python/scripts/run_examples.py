"""A program that runs the example of every public name, in the working directory.

The examples patch Accelerate for good, so they need a process of their own.
"""

import doctest
import inspect
import sys
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from safetensors.numpy import save_file

import ringfeed
from helpers.network import address
from helpers.pictures import encoded, put, write_shard
from helpers.texts import letters, write_lines

NAMES = {name: getattr(ringfeed, name) for name in [*ringfeed.__all__, "VectorEnv"] if name != "transforms"}
for module in (ringfeed.transforms, ringfeed.sb3, ringfeed.ray):
    NAMES |= {name: getattr(module, name) for name in module.__all__}


def members(kind):
    """The public methods and properties that ringfeed defines for a class."""
    for base in getattr(kind, "__mro__", ()):
        if base.__module__.partition(".")[0] == "ringfeed":
            for name, member in vars(base).items():
                is_code = inspect.isroutine(member) or isinstance(member, property | cached_property)
                if is_code and not name.startswith("_"):
                    yield name, getattr(base, name)


def write_files():
    """Writes what the examples say that they are given."""
    photo = encoded(Image.new("RGB", (40, 30)), "PNG")
    put("photos/cat/0.png", photo)
    put("photos/dog/0.png", photo)
    write_shard("train-000.tar", [("a.png", photo), ("a.cls", b"0"), ("b.png", photo), ("b.cls", b"1")])
    pq.write_table(pa.table({"tokens": [[5, 6], [7]]}), "reviews.parquet")
    save_file({"x": np.float32([[1, 2], [3, 4]])}, "features.safetensors")
    write_lines("letters.jsonl", ["a b", "c"])
    put("letters/tokenizer.json", letters().to_str().encode())


def main():
    write_files()
    runner = doctest.DocTestRunner()
    for name, value in NAMES.items():
        text = "\n\n".join(inspect.getdoc(part) for part in (value, *dict(members(value)).values()))
        for taken in ("127.0.0.1:7001", "127.0.0.1:7002"):
            text = text.replace(taken, address())
        runner.run(doctest.DocTestParser().get_doctest(text, {"ringfeed": ringfeed}, name, None, 0))
    return runner.failures > 0


if __name__ == "__main__":
    sys.exit(main())
