"""Giving two runs the same noise, however each divides the batch, and leaving the generators as they were."""

import random
import sys
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dp_patch import _torch
from dp_patch._common.arguments import tensors_among

# For each kind of random operator: the results of each of its calls on one device.
Draws = dict[tuple[Any, ...], list[list[Tensor]]]

_SCALAR_COINS = ("bernoulli_.float", "bernoulli.p")


class Shard(NamedTuple):
    """Which replica a thread runs."""

    rank: int
    replicas: int


class Noise:
    """The random operators of one run. Dropout keeps everything. Other draws are recorded, or taken from a record."""

    def __init__(self, record: Draws | None = None) -> None:
        self.is_recording = record is None
        self.record: Draws = defaultdict(list) if record is None else record
        self.generators: dict[int, tuple[torch.Generator, Tensor]] = {}  # the user's own, with their first states

    def restore_generators(self) -> None:
        for generator, state in self.generators.values():
            generator.set_state(state)

    def mode(self, shard: Shard | None = None, *, only_dropout: bool = False) -> Any:
        """A context for one thread."""
        return _Mode(self, shard, only_dropout)


class _Mode(_torch.DispatchMode):  # type: ignore[misc]
    def __init__(self, noise: Noise, shard: Shard | None, only_dropout: bool) -> None:
        super().__init__()
        self._noise, self._shard, self._only_dropout = noise, shard, only_dropout
        self._cursors: dict[tuple[Any, ...], tuple[int, int]] = {}  # the next draw, and how much of it is used up

    def __torch_dispatch__(self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        with _torch.natively():  # function modes have seen this call already, or must not see it
            return self._run(operator, args, kwargs)

    def _run(self, operator: Any, args: Sequence[Any], kwargs: Any) -> Any:
        names, written = _torch.arguments_of(operator)
        given = {**dict(zip(names, args, strict=False)), **(kwargs or {})}
        if switch := _dropout_switch(operator.__name__, given):
            return operator(*(switch.get(name, given[name]) for name in names[: len(args)]), **_only(switch, kwargs))
        if not _torch.is_random(operator) or "dropout" in operator.__name__ or "dropout_p" in names:
            return operator(*args, **kwargs or {})
        if isinstance(generator := given.get("generator"), torch.Generator):
            self._noise.generators.setdefault(_torch.generator_key(generator), (generator, generator.get_state()))
        result = operator(*args, **kwargs or {})
        # Dropout comes to this on the CPU, and for whole channels. With no record, a checkpoint repeats it too.
        if operator.__name__ in _SCALAR_COINS and given.get("p", 0.5) >= 0.5:
            return result.fill_(1)
        if not self._only_dropout:
            self._share(operator, tensors_among([result, *map(given.get, written)]))
        return result

    def _share(self, operator: Any, results: list[Tensor]) -> None:
        kind = operator, *((result.dtype, result.is_cpu) for result in results)
        if self._noise.is_recording:
            self._noise.record[kind].append([result.clone() for result in results])
            return
        draws, (number, used) = self._noise.record.get(kind, ()), self._cursors.get(kind, (0, 0))
        axes = _differing_axes(results[0], draws[number][0]) if number < len(draws) else None
        if axes is None or len(axes) > 1:
            return
        wanted, self._cursors[kind] = draws[number], (number + 1, 0)
        if axes:
            size, total = results[0].shape[axes[0]], wanted[0].shape[axes[0]]
            start = self._start_of(size, total) if self._shard else used
            if not 0 <= start <= total - size or operator.__name__.startswith("randperm"):
                return
            if not self._shard and start + size < total:  # an exact call draws for its parts in turn
                self._cursors[kind] = number, start + size
            wanted = [own.narrow(axes[0], start, size) if own.shape == wanted[0].shape else own for own in wanted]
        for result, own in zip(results, wanted, strict=True):
            if result.shape == own.shape:
                result.copy_(own)

    def _start_of(self, size: int, total: int) -> int:
        """All shards but the last are equally long."""
        assert self._shard is not None
        return total - size if self._shard.rank == self._shard.replicas - 1 else self._shard.rank * size


def _dropout_switch(operator: str, given: dict[str, Any]) -> dict[str, Any]:
    """The arguments that turn dropout off in this operator."""
    if "dropout" in operator:
        return {"train": False} if "train" in given and "p" in given else {}
    return {name: 0.0 for name in ("dropout_p", "dropout") if given.get(name)}


def _only(switch: dict[str, Any], kwargs: dict[str, Any] | None) -> dict[str, Any]:
    return {name: switch.get(name, value) for name, value in (kwargs or {}).items()}


def _differing_axes(part: Tensor, whole: Tensor) -> list[int] | None:
    pairs = zip(part.shape, whole.shape, strict=False)
    return [axis for axis, (own, other) in enumerate(pairs) if own != other] if part.ndim == whole.ndim else None


class Generators:
    """The states of torch's, Python's and NumPy's global generators at one moment."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        generators = [torch.default_generator, *map(_torch.generator_of, devices)]
        self._torch = [(generator, generator.get_state()) for generator in generators]
        self._python, self._numpy = random.getstate(), _numpy_random().get_state() if _numpy_random() else None

    def restore(self, *, only_others: bool = False) -> None:
        for generator, state in () if only_others else self._torch:
            generator.set_state(state)
        random.setstate(self._python)
        if self._numpy is not None:
            _numpy_random().set_state(self._numpy)

    def others(self) -> tuple[Any, ...]:
        """Python's and NumPy's, in a form that can be compared."""
        return self._python, self._numpy and (self._numpy[1].tobytes(), *self._numpy[2:])


def _numpy_random() -> Any:
    return sys.modules.get("numpy.random")
