"""A backward towards chosen inputs, such as ``autograd.grad``, runs on one thread once there are exact calls.

In such a backward, the node of an in-place edit of a view adds to a table that the other devices' threads are reading,
without a lock. About one gradient in a hundred then comes out wrong, with no error.
"""

from collections.abc import Callable
from typing import Any

import torch

is_needed = False


def run(wrapped: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not (is_needed and (args[4] if len(args) > 4 else kwargs.get("inputs"))):
        return wrapped(*args, **kwargs)
    with torch.autograd.set_multithreading_enabled(False):
        return wrapped(*args, **kwargs)
