"""The lock for the tables that all models share.

Note [The order of locks]
Reading a source, writing to it and delivering its gradients can run the user's code, and can wait for a device. So
each model has its own locks for that. None is held while a forward runs. They are taken in this order:

1. ``Record.lock``, for one model's source, replicas and channel. A thread has only one model's at a time.
2. Those of its held gradients and of its kept copies.
3. ``LOCK``, only to look something up or to note it.
"""

from dp_patch import _python

LOCK = _python.fork_safe_lock()
