"""Making a module's calls to its trainable submodules data-parallel, while it runs once itself.

Nobody has promised that such a call takes a batch and returns one. So it is split only if its arguments have
the step's rows, and its result is used only if it has them too. Every other call runs whole on the source.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from dp_patch._integrations.common import nested
from dp_patch._integrations.common.shards import Arguments, Sizes, count_rows, divide, run_shards, shard_sizes
from dp_patch._integrations.common.steps import Steps
from dp_patch._seams import (
    CALL_OVERRIDE,
    Site,
    call_without_override,
    current_replica,
    is_checkpointing,
    version,
    warn_once,
)

_PLAIN = (type(None), bool, str, torch.dtype)


@dataclass
class _Experience:
    """What calls to one submodule, with one kind of arguments, have shown."""

    whole: bool = False
    doubtful: bool = False  # some length has equalled the shard size, perhaps by chance
    axes: list[int] | None = None  # the batch axis of each tensor in the result


class _NotByRows(Exception):
    """Raised on a replica, so that nothing is written back."""


class _Redirect(functools.partial[Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # the step may copy or save its submodules


class Submodules:
    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._experience: dict[tuple[Any, ...], _Experience] = {}
        self._redirects: dict[int, tuple[nn.Module, _Redirect, Any]] = {}  # with what each has replaced

    @contextlib.contextmanager
    def in_parallel(self, root: nn.Module, batch: Any, optimized: Iterable[Tensor]) -> Iterator[None]:
        rows = frozenset(len(tensor) for tensor in nested.tensors_of(batch) if tensor.ndim)
        # A GAN freezes its parts in turn, so the flag alone would miss one.
        trained = set(map(id, chain(optimized, (p for p in root.parameters() if p.requires_grad))))
        for path, module in root.named_modules():
            if path and not trained.isdisjoint(map(id, module.parameters())):
                redirect = _Redirect(self._call, module, path, rows)
                self._redirects[id(module)] = module, redirect, vars(module).get(CALL_OVERRIDE)
        try:
            self._switch(self._redirects, on=True)
            yield
        finally:
            self._switch(self._redirects, on=False)
            self._redirects = {}

    def _switch(self, keys: Iterable[int], on: bool) -> None:
        for module, redirect, earlier in map(self._redirects.__getitem__, keys):
            if on or earlier is not None:
                vars(module)[CALL_OVERRIDE] = redirect if on else earlier
            else:
                vars(module).pop(CALL_OVERRIDE, None)

    @contextlib.contextmanager
    def _suspended(self, modules: Iterable[nn.Module]) -> Iterator[None]:
        keys = [id(module) for module in modules if isinstance(vars(module).get(CALL_OVERRIDE), _Redirect)]
        self._switch(keys, on=False)
        try:
            yield
        finally:
            self._switch(keys, on=True)

    def _call(self, module: nn.Module, path: str, batch_rows: frozenset[int], /, *args: Any, **kwargs: Any) -> Any:
        if current_replica():  # of a sibling, which has reached outside its own tree
            return call_without_override(module, *args, **kwargs)
        arguments = Arguments(args, kwargs)
        rows = _rows_to_split(module, arguments, batch_rows)
        experience = self._experience.setdefault((path, module.training, _kind_of(arguments)), _Experience())
        problem = None
        with self._suspended(module.modules()):
            if rows and not experience.whole and len(sizes := self._sizes(module, arguments, rows, experience)) > 1:
                undo = _checkpoint(module, self._steps.devices[0]) if experience.axes is None else None
                try:
                    return self._split(module, arguments, sizes, experience)
                except torch.cuda.OutOfMemoryError:
                    raise
                except Exception as error:
                    problem = _describe(error)
                if undo:
                    undo()
            if not rows or problem:
                output = module(*args, **kwargs)
                if problem:
                    self._learn_from(problem, module, path, experience, sizes)
                return output
        with self._suspended([module]):  # its children may still work by rows
            return module(*args, **kwargs)

    def _learn_from(self, problem: str, module: nn.Module, path: str, experience: _Experience, sizes: Sizes) -> None:
        """The call has worked on the whole batch, after failing on its shards."""
        if problem == _AMBIGUOUS:
            experience.doubtful = True
        elif min(sizes) > 1 or problem in (_UNBATCHED, _EDITS):  # many layers refuse a single row
            experience.whole = True
            remedy = "To split it, let it take and return tensors with one row per sample."
            warn_once(Site(type(module), path, "forward"), f"{problem}, so it gets the whole batch", remedy)

    def _sizes(self, module: nn.Module, arguments: Arguments, rows: int, experience: _Experience) -> Sizes:
        sizes = shard_sizes(rows, len(self._steps.devices))
        if experience.axes is not None or len(set(sizes)) > 1:
            return sizes
        shapes = chain((p.shape for p in module.parameters()), (t.shape[1:] for t in nested.tensors_of(arguments)))
        if not experience.doubtful and not any(sizes[0] in shape for shape in shapes):
            return sizes
        # With uneven shards, no other axis can pass for the batch's. Once is enough.
        return tuple(filter(None, (sizes[0] + 1, *sizes[1:-1], sizes[-1] - 1)))

    def _split(self, module: nn.Module, arguments: Arguments, sizes: Sizes, experience: _Experience) -> Any:
        devices = self._steps.devices
        results: dict[int, list[Any]] = {}

        def call(replica: nn.Module, shard: Arguments) -> Any:
            running, before = current_replica(), _state_of(shard)
            assert running
            output = replica(*shard.args, **shard.kwargs)
            if _state_of(shard) != before:
                raise _NotByRows(_EDITS)
            results[running.rank] = list(nested.leaves_of(output))
            if len(results) == len(sizes):
                experience.axes = _find_axes([results[rank] for rank in range(len(sizes))], sizes, experience.axes)
            return output

        shards = divide(arguments, sizes, devices)
        if experience.axes is None:  # a trial must not edit the caller's tensors, of which this shard holds views
            shards[0] = nested.map_leaves(shards[0], lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf)
        outputs = run_shards(module, call, shards, devices, self._steps.holding)
        columns = zip(*(nested.tensors_of(output) for output in outputs), strict=True)
        axes = experience.axes or ()
        joined = (nested.concatenate(list(parts), axis, devices[0]) for parts, axis in zip(columns, axes, strict=True))
        return nested.map_leaves(outputs[0], lambda leaf: next(joined) if isinstance(leaf, Tensor) else leaf)


_UNBATCHED = "returns something that does not have one row per sample"
_AMBIGUOUS = "returns a tensor with several axes as long as its shard"
_EDITS = "edits its arguments in place"


def _state_of(shard: Arguments) -> list[tuple[int, int]]:
    return [(id(leaf), version(leaf) if isinstance(leaf, Tensor) else 0) for leaf in nested.leaves_of(shard)]


def _describe(error: Exception) -> str:
    if isinstance(error, _NotByRows):  # it has been raised anew, with the traceback in its message
        return next(problem for problem in (_UNBATCHED, _AMBIGUOUS, _EDITS) if str(error).rstrip().endswith(problem))
    return f"raises {type(error).__name__} on a shard of the batch"


def _find_axes(leaves: list[list[Any]], sizes: Sizes, known: list[int] | None) -> list[int]:
    if len(set(map(len, leaves))) > 1:
        raise _NotByRows(_UNBATCHED)
    candidates = []
    for parts in zip(*leaves, strict=True):
        if all(isinstance(part, Tensor) for part in parts):
            candidates.append(nested.batch_axes(list(parts), sizes))
        elif not all(isinstance(part, _PLAIN) and part == parts[0] for part in parts):
            raise _NotByRows(_UNBATCHED)
    if not candidates or not all(candidates):
        raise _NotByRows(_UNBATCHED)
    if known and len(known) == len(candidates) and all(map(list.__contains__, candidates, known)):
        return known
    if any(len(axes) > 1 for axes in candidates):
        raise _NotByRows(_AMBIGUOUS)
    return [axes[0] for axes in candidates]


def _rows_to_split(module: nn.Module, arguments: Arguments, batch_rows: frozenset[int]) -> int | None:
    """The arguments' rows, if they are those of the step's batch, or of several such batches end to end."""
    rows = count_rows(arguments)
    if rows is None or any(map(nn.parameter.is_lazy, module.parameters())):
        return None
    if is_checkpointing():  # it would not restore the other devices' generators before recomputing
        return None
    for leaf in nested.leaves_of([*arguments.args, *arguments.kwargs.values()]):
        # An object could be written to, and a number could describe the whole batch.
        if not isinstance(leaf, (Tensor, float, int, *_PLAIN)) or (type(leaf) is int and leaf == rows):
            return None
    tensors = [tensor for tensor in nested.tensors_of(arguments) if tensor.ndim]
    if isinstance(module, nn.RNNBase | nn.MultiheadAttention) and not (module.batch_first and tensors[0].ndim == 3):
        return None
    time_may_come_first = rows not in batch_rows or any(
        getattr(member, "batch_first", True) is False for member in module.modules()
    )
    if time_may_come_first and any(tensor.ndim > 1 and tensor.shape[1] in batch_rows for tensor in tensors):
        return None
    return rows if any(size > 1 and rows % size == 0 for size in batch_rows) else None


def _kind_of(arguments: Arguments) -> tuple[Any, ...]:
    kinds = (
        leaf.ndim if isinstance(leaf, Tensor) else leaf if isinstance(leaf, _PLAIN) else type(leaf)
        for leaf in nested.leaves_of(arguments)
    )
    return *arguments.kwargs, *kinds


def _checkpoint(module: nn.Module, device: torch.device) -> Callable[[], None]:
    """Returns a function that takes back what outlasts a failed call: writes into buffers, and random draws."""
    buffers = [(buffer, buffer.detach().clone()) for buffer in module.buffers()]
    host_state, device_state = torch.get_rng_state(), torch.cuda.get_rng_state(device)

    def undo() -> None:
        for buffer, value in buffers:
            buffer.data.copy_(value)
        torch.set_rng_state(host_state)
        torch.cuda.set_rng_state(device_state, device)

    return undo
