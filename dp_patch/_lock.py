"""The one lock under which sources are read and written. It is never held while replicas run."""

import os
import threading


class _Lock:
    def __init__(self) -> None:
        self._renew()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._renew)  # its holder does not exist in the child

    def _renew(self) -> None:
        self.mutex = threading.RLock()

    def __enter__(self) -> None:
        self.mutex.acquire()

    def __exit__(self, *exception: object) -> None:
        self.mutex.release()


LOCK = _Lock()
