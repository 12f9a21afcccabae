"""``TrainingArguments.n_gpu``, by which the ``Trainer`` and its subclasses size their batches and scale their loss."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from dp_patch._common.options import value_of
from dp_patch._patching import Patches

_reads_as_one = ContextVar("reads_as_one", default=False)


def apply(package: ModuleType, patches: Patches) -> None:
    kind = package.TrainingArguments
    replacements = {"n_gpu": _count, "train_batch_size": _batch_size, "eval_batch_size": _batch_size}
    for name, replacement in replacements.items():
        stock = getattr(kind, name)
        patches.set(kind, name, property(functools.partial(replacement, stock.fget), doc=stock.__doc__))


@contextlib.contextmanager
def read_as_one(applies: bool) -> Iterator[None]:
    """For code that gets one loss from all the GPUs. The batch sizes keep the real number."""
    token = _reads_as_one.set(applies)
    try:
        yield
    finally:
        _reads_as_one.reset(token)


def _count(stock: Callable[[Any], int], arguments: Any) -> int:
    # Under `devices` the trainer makes no wrapper, and the option shares out its calls of the model.
    if _reads_as_one.get() or value_of("devices") is not None:
        return min(stock(arguments), 1)
    return stock(arguments)


def _batch_size(stock: Callable[[Any], int], arguments: Any) -> int:
    with read_as_one(False):
        return stock(arguments)
