"""`Logger`, and Python callables as sinks."""
