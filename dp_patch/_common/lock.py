"""The one lock under which sources are read and written. It is never held while replicas run."""

from dp_patch import _python

LOCK = _python.fork_safe_lock()
