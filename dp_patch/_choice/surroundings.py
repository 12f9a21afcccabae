"""Counters and generators beside a model. Each replica would advance them, and might then take a path of its own."""

import contextlib
import inspect
import pickle
import random
from collections.abc import Iterable
from typing import Any


def state_beside(modules: Iterable[object]) -> list[Any]:
    """The global numbers of these modules' forwards, and the state of the generators that those can name."""
    state: list[Any] = []
    for forward in {inspect.unwrap(inspect.getattr_static(kind, "forward")) for kind in set(map(type, modules))}:
        if inspect.isfunction(forward) and not str(forward.__module__).startswith("torch."):
            named = list(forward.__globals__.values())
            state += [value for value in named if type(value) in (int, float)]
            for cell in forward.__closure__ or ():
                with contextlib.suppress(ValueError):  # it is empty
                    named.append(cell.cell_contents)
            state += map(pickle.dumps, filter(_is_generator, named))
    return state


def _is_generator(value: object) -> bool:
    return type(value) is random.Random or str(type(value).__module__).startswith("numpy.random")
