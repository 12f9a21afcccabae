"""The lock for the tables that all models share.

Note [The order of locks]
Reading a source, writing to it and delivering its gradients can run the user's code, and can wait for a device. So
each model has its own locks for that. None is held while a forward runs. They are taken in this order:

1. ``Channel.lock``, which is also ``Record.lock``, for one model's source, replicas and channel. A thread has only one
   model's at a time.
2. Those of its held gradients and of its kept copies. Assigning to the ``.grad`` of a parameter that several models
   share takes the first of these for each of them, in the order of their ids.
3. Those under which no other is taken, and which wait for nothing: ``LOCK``, that of the list of models that hold
   gradients, and that of one reduction's buckets. They serve only to look something up or to note it.
"""

from dp_patch import _python

LOCK = _python.fork_safe_lock()
