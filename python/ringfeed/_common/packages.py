"""Which package a module belongs to."""


def package_of(module: object) -> str:
    """The top package of the module with this name. A class's `__module__` need not be a text."""
    return str(module).partition(".")[0]
