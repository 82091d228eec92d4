"""Python functions and classes as the routines of `ringfeed run`."""
