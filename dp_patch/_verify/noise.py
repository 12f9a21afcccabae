"""Giving two runs the same noise, however each divides the batch."""

import contextlib
import random
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from numbers import Number
from typing import Any

import torch
from torch import Tensor

from dp_patch import _torch
from dp_patch._common.arguments import tensors_among
from dp_patch._common.values import is_array
from dp_patch._patching import Patches

Kind = tuple[Any, ...]  # of draw: its function, and what else two draws must have in common
Draws = dict[Kind, list[Any]]  # each call's results on one device

_SCALAR_COINS = ("bernoulli_.float", "bernoulli.p")
# Not those that choose among rows or shuffle them: on a shard they do something else.
_PYTHON_DRAWS = "random uniform gauss normalvariate betavariate expovariate randint randrange"
_NUMPY_DRAWS = (
    "random random_sample rand randn uniform normal standard_normal beta binomial exponential poisson randint"
)


class Noise:
    """The random draws of one run. Dropout keeps everything. Other draws are recorded, or taken from a record.

    Attributes:
        is_complete: every draw was recorded, or found in the record.
        dtypes: of all that the run has computed.
    """

    def __init__(self, record: Draws | None = None) -> None:
        self.is_recording, self.is_complete = record is None, True
        self.record: Draws = defaultdict(list) if record is None else record
        self.dtypes: set[torch.dtype] = set()
        self.own_generators: dict[int, tuple[torch.Generator, Tensor]] = {}  # the user's, with their first states

    @contextlib.contextmanager
    def in_process(self) -> Iterator[None]:
        """Around the whole run. Threads that are not :meth:`in_thread` draw as always."""
        patches = Patches()
        try:
            for module, names in ((random, _PYTHON_DRAWS), (sys.modules.get("numpy.random"), _NUMPY_DRAWS)):
                for name in names.split() if module else ():
                    patches.wrap(module, name, _draw_on_host)
            yield
        finally:
            patches.undo()
            for generator, state in self.own_generators.values():
                generator.set_state(state)

    @contextlib.contextmanager
    def in_thread(self, rank: int = 0, replicas: int = 0, *, only_dropout: bool = False) -> Iterator[None]:
        """For the calling thread, or for that of one of several ``replicas``."""
        outer, cursor = _thread.cursor, None if only_dropout else _Cursor(self, rank, replicas)
        try:
            _thread.cursor = cursor
            with _Operators(self, cursor):
                yield
        finally:
            _thread.cursor = outer


class _Cursor:
    """One thread's place in the record."""

    def __init__(self, noise: Noise, rank: int, replicas: int) -> None:
        self._noise, self._rank, self._replicas = noise, rank, replicas
        self._places: dict[Kind, tuple[int, int]] = {}  # the next draw, and how much of it is used up

    def number(self, kind: Kind, drawn: Any) -> Any:
        draws, (place, _) = self._noise.record.get(kind, ()), self._places.get(kind, (0, 0))
        if self._noise.is_recording:
            self._noise.record[kind].append(drawn)
        elif place < len(draws):
            self._places[kind] = place + 1, 0
            return draws[place]
        else:
            self._noise.is_complete = False
        return drawn

    def overwrite(self, kind: Kind, results: list[Tensor]) -> None:
        if self._noise.is_recording:
            self._noise.record[kind].append([result.clone() for result in results])
        elif (wanted := self._next(kind, results[0])) is None:
            self._noise.is_complete = False
        else:
            for result, own in zip(results, wanted, strict=True):
                if result.shape == own.shape:
                    result.copy_(own)

    def _next(self, kind: Kind, part: Tensor) -> list[Tensor] | None:
        """The recorded results, cut to this part's rows."""
        draws, (place, used) = self._noise.record.get(kind, ()), self._places.get(kind, (0, 0))
        if place >= len(draws) or draws[place][0].ndim != part.ndim:
            return None
        wanted: list[Tensor] = draws[place]
        shape, self._places[kind] = wanted[0].shape, (place + 1, 0)
        axes = [axis for axis in range(part.ndim) if part.shape[axis] != shape[axis]]
        if not axes:
            return wanted
        size, total = part.shape[axes[0]], shape[axes[0]]
        # All shards but the last are equally long. An exact call draws for its parts in turn.
        start = used if not self._replicas else total - size if self._rank == self._replicas - 1 else self._rank * size
        if len(axes) > 1 or not 0 <= start <= total - size or "randperm" in str(kind[0]):
            return None
        if not self._replicas and start + size < total:
            self._places[kind] = place, start + size
        return [own.narrow(axes[0], start, size) if own.shape == shape else own for own in wanted]


class _Thread(threading.local):
    cursor: _Cursor | None = None


_thread = _Thread()


def _draw_on_host(wrapped: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    result, cursor = wrapped(*args, **kwargs), _thread.cursor
    if cursor is not None and isinstance(result, Number):
        return cursor.number((wrapped, repr(args), repr(kwargs)), result)
    if cursor is not None and is_array(result) and result.dtype.kind in "if":
        with _torch.natively(), _torch.outside_dispatch_modes():
            cursor.overwrite((wrapped, result.dtype), [torch.from_numpy(result)])
    return result


class _Operators(_torch.DispatchMode):  # type: ignore[misc]
    def __init__(self, noise: Noise, cursor: _Cursor | None) -> None:
        super().__init__()
        self._noise, self._cursor = noise, cursor

    def __torch_dispatch__(self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        with _torch.natively():  # function modes have seen this call already, or must not see it
            result = self._run(operator, args, kwargs or {})
            if isinstance(result, Tensor):
                self._noise.dtypes.add(result.dtype)
            return result

    def _run(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        names, written = _torch.arguments_of(operator)
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        if switch := _dropout_switch(operator.__name__, given):
            given |= switch
            return operator(*map(given.get, names[: len(args)]), **{name: given[name] for name in kwargs})
        if not _torch.is_random(operator) or "dropout" in operator.__name__ or {"dropout", "dropout_p"} & {*names}:
            return operator(*args, **kwargs)
        if isinstance(generator := given.get("generator"), torch.Generator):
            self._noise.own_generators.setdefault(_torch.generator_key(generator), (generator, generator.get_state()))
        result = operator(*args, **kwargs)
        # Dropout comes to this on the CPU, and for whole channels. It needs no record, so a checkpoint repeats it.
        if operator.__name__ in _SCALAR_COINS and given.get("p", 0.5) >= 0.5:
            return result.fill_(1)
        if self._cursor and (results := tensors_among([result, *map(given.get, written)])):
            self._cursor.overwrite((operator, *((own.dtype, own.is_cpu) for own in results)), results)
        return result


def _dropout_switch(operator: str, given: dict[str, Any]) -> dict[str, Any]:
    """The arguments that turn dropout off in this operator."""
    if "dropout" in operator:
        return {"train": False} if "train" in given and "p" in given else {}
    return {name: 0.0 for name in ("dropout_p", "dropout") if given.get(name)}
