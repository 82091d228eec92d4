"""The layout of the Python package."""

import ast
import re
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import ringfeed

PACKAGE = Path(ringfeed.__file__).parent
ROOMS = [
    *("_native", "_old_pickles", "_common", "_backend", "_inspect", "transforms", "_datasets", "_compile"),
    *(
        "_loader",
        "_env",
        "sb3",
        "_pool",
        "_ray",
        "ray",
        "_log",
        "_routines",
        "_bridge",
        "_integrations",
        "__init__",
        "__main__",
    ),
]


def rooms_imported_by(file):
    package = ".".join(file.relative_to(PACKAGE.parent).parent.parts)
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}".split(".")[1] for alias in node.names)


def test_each_room_imports_only_those_before_it():
    for file in PACKAGE.rglob("*.py"):
        room = file.relative_to(PACKAGE).parts[0].removesuffix(".py")
        assert set(rooms_imported_by(file)) <= set(ROOMS[: ROOMS.index(room) + 1]), file


def test_the_package_uses_nothing_that_condas_python_lacks():
    """Conda builds it against a C library that is older than these."""
    names = re.compile(r"\b(os|signal)\.(memfd_create|pidfd_\w+|copy_file_range|MFD_\w+|RWF_\w+)|F_\w*SEAL")
    assert not [file for file in PACKAGE.rglob("*.py") if names.search(file.read_text())]


def test_the_package_imports_numpy_and_torch_only_for_the_names_that_need_them():
    program = """
import sys, ringfeed
assert "numpy" not in sys.modules
ringfeed.Bridge, ringfeed.Logger, ringfeed.Pool, ringfeed.SharedList, ringfeed.VectorEnv
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
