"""Workers on a Ray cluster.

The *caller* is the process that has the loader or the pool. It has Ray *reserve* resources for each worker.
On each node that gets any, one actor, the *host*, runs an ordinary local group of workers for it.
"""
