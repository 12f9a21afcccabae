"""Judging an exact call: would replicas give the same? See Note [Judged and watched calls] in ``trace``."""

import dataclasses
import functools
import inspect
import itertools
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dp_patch import _torch
from dp_patch._choice import trace
from dp_patch._choice.kinds import has_torchs_hook
from dp_patch._choice.rows import RowTracker
from dp_patch._choice.surroundings import state_beside
from dp_patch._choice.trace import UNKNOWN, Origins, Place, Result, Step, Trace, ancestors_of
from dp_patch._common.arguments import tensors_among
from dp_patch._common.placement import Placement
from dp_patch._common.snapshot import Snapshot, as_dict, classes_with_state
from dp_patch._common.values import MISSING, is_tensor
from dp_patch._common.walk import tensors_in
from dp_patch._exact.arguments import edited_by
from dp_patch._exact.call import call as exact_call
from dp_patch._exact.device_count import DeviceCount
from dp_patch._exact.log import name_of
from dp_patch._exact.model import Model
from dp_patch._exact.scope import CallScope, current_mode
from dp_patch._replicas.tables import differing_names
from dp_patch._replicas.tracker import BOOKKEEPING
from dp_patch._sharded import dispatch
from dp_patch._sharded.operands import find, is_dense
from dp_patch._sharded.table import HANDLERS, RULES
from dp_patch._sharded.tensor import Cover, Sharded, attributes_of, is_stand_in, whole_of
from dp_patch._transport.fingerprint import can_fingerprint

_BACKWARDS = (Tensor.backward, torch.autograd.backward)
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_MEMORY = (Tensor.data_ptr, Tensor.untyped_storage, Tensor.storage_offset)
_DRAWS = "it draws random numbers"
_SPECIAL = "the model has a tensor of a special class or layout"
_ESCAPES = "rows of the batch are kept outside the model, or leave the devices"


class _SizeQueries:
    """Tells the program's questions about sizes from our own. Spread tensors keep it, so it holds nothing else."""

    def __init__(self) -> None:
        self.is_program_running = True
        self.asked: list[Result] = []

    def note(self, result: Result) -> None:
        if self.is_program_running:
            self.add(result)

    def add(self, result: Result) -> None:
        if not result.was_measured:
            result.was_measured = True
            self.asked.append(result)


class Judge:
    """Runs one exact call, and looks on.

    Attributes:
        doubt: the first reason why replicas might not give the same, if there is one.
        difference: why stock, which runs each shard alone, would give something else.
        reads_arguments: an operator has had the values or the size of a tensor argument.
        has_met_strangers: an operator has had a tensor that is neither the model's nor the call's.
        returns_rows: an output has the batch, on whichever axis.
        snapshot: takes the call back.
    """

    def __init__(self, model: Model, args: Any, kwargs: Any, rows: int, placement: Placement) -> None:
        self._model = model
        self._arguments = args, kwargs
        self._placement = placement._replace(output_device=None)
        self._device_0 = placement.devices[0]
        self._origins = Origins(self._device_0)
        self._tracker = RowTracker(max(rows, 2), self._device_0)
        self._generator = _torch.generator_of(self._device_0)
        self._sizes = _SizeQueries()
        self._places = _places_in(model)
        self._row_numbers: set[Result] = set()
        self._returned: list[Result] = []
        self.trace = Trace(rows)
        self.doubt: str | None = None
        self.difference: str | None = None
        self.reads_arguments = self.has_met_strangers = self.returns_rows = False
        modules = list(model.modules.values())
        self.snapshot = Snapshot(self._device_0, modules, [args, kwargs], classes_with_state(map(type, modules)))
        if self.snapshot.blind_spot:
            self._doubt(f"the model or an argument holds {self.snapshot.blind_spot}, in which an edit would not show")
        self._note_arguments()

    def run(self) -> Any:
        """The output, which may be spread."""
        kinds = set(map(type, self._model.modules.values()))
        beside = state_beside(kinds)
        self._origins.count_holders()
        self._note_parameters()
        chosen = DeviceCount(self._model, *self._arguments, self._placement, uses_all=True)
        output = [exact_call(self._model, self._forward, *self._arguments, self._placement, chosen)]
        self._judge_output(output[0])
        self._judge_writes(list(map(id, [*tensors_in(self._arguments).values(), *tensors_among(output[0])])))
        if self.snapshot.has_drawn():
            self._doubt(_DRAWS)
        if state_beside(kinds) != beside:
            self._doubt("it advances a global counter or a generator")
        self._tracker.end_trials()
        self.trace.depends_on_size |= any(result.axis is not None for result in self._sizes.asked)
        kept = self.trace.output, *(write.value for write in self.trace.writes.values())
        if not self.doubt and self._origins.have_rows_escaped(output, kept):
            self._doubt(_ESCAPES)
        return output[0]

    def _doubt(self, reason: str) -> None:
        self.doubt = self.doubt or reason

    def _differs(self, reason: str) -> None:
        self._doubt(reason)
        self.difference = self.difference or reason

    def _note_arguments(self) -> None:
        rows, dim = self.trace.rows, self._placement.dim
        tensors = list(tensors_in(self._arguments).values())  # those that scatter reaches
        for tensor in tensors:
            is_plain = type(tensor) is Tensor and is_dense(tensor) and not tensor.is_nested
            result = Result(_shape_of(tensor))
            if not is_plain or tensor.device != self._device_0 or vars(tensor):
                self._doubt("an argument is no plain tensor on device 0")
            if has_batch(result.shape, dim, rows) and result.shape[dim] == rows:
                result.axis = dim % tensor.ndim
            elif result.shape:
                self._differs(f"an argument of shape {tuple(result.shape)} does not have the batch on dim {dim}")
            self.trace.arguments.append(result)
            self._origins.note(tensor, result)
        if not rows:
            self._differs("it has no tensor argument that stock could split")
        in_objects = tensors_among(self._arguments, in_objects=True)
        if len(in_objects) != len(tensors):
            self._doubt("an object among its arguments holds tensors, or it gets one tensor twice")
        self._argument_memory = _memory_of(in_objects)
        self._state_memory = _memory_of(list(self.snapshot.tensors.values()))
        attributes = (value for module in self._model.modules.values() for value in vars(module).values())
        own = [*self._model.weights(), *filter(is_tensor, attributes)]
        self._own_memory = _memory_of([tensor for tensor in own if tensor.device == self._device_0])

    def _note_parameters(self) -> None:
        parameters = list(self._model.parameters.values())
        self.trace.parameters = [Result(_shape_of(parameter)) for parameter in parameters]
        self._origins.note_all(parameters, self.trace.parameters)
        if not all(map(can_fingerprint, parameters)):
            self._doubt(_SPECIAL)

    def _forward(self, /, *args: Any, **kwargs: Any) -> Any:
        mode = current_mode()
        assert mode is not None
        scope = mode.scope
        try:
            scope.dispatch = self._dispatch
            return self._model.source(*args, **kwargs)
        finally:
            scope.dispatch = dispatch.run
            self._sizes.is_program_running = False
            if scope.has_run_unseen_code or scope.obstacles:
                self._doubt("it runs code that cannot be followed, such as an autograd.Function or compiled code")

    def _dispatch(self, function: Any, types: Any, args: Any, kwargs: Any, scope: CallScope) -> Any:
        try:
            self._sizes.is_program_running = False
            if function in trace.SIZE_QUERIES and args:
                self._sizes.add(result := self._origin_of(args[0]))
                self.reads_arguments |= result in self.trace.arguments
            run = dispatch.run if function in trace.NO_STEPS else self._run_step
            return run(function, types, args, kwargs, scope)
        finally:
            self._sizes.is_program_running = True

    def _run_step(self, function: Any, types: Any, args: Any, kwargs: Any, scope: CallScope) -> Any:
        if _torch.has_saved_tensor_hooks():
            self._doubt("it has saved-tensor hooks, as a checkpoint does")
        operands = find((args, kwargs), Tensor)
        edited = _edited(function, args, kwargs, operands)
        edits = self._keep_state(function, operands, edited)
        sources = self._tracker.sources_of(function, list(map(self._origin_of, operands)))
        description = self._origins.describe_step(function, args, kwargs) if not self.doubt else []
        mixer = next(filter(None, map(self._tracker.mixed.get, sources.values())), None)
        axes = None if mixer else self._tracker.axes_after(function, args, kwargs, sources)
        first_shape = _shape_of(operands[0]) if operands else ()
        draws_before = _torch.state_bytes(self._generator)
        try:
            returned = dispatch.run(function, types, args, kwargs, scope)
        except Exception:
            self._doubt("an operator has raised an error")
            raise
        has_drawn = _torch.state_bytes(self._generator) != draws_before
        if has_drawn or (function in HANDLERS and function != _SET_DATA) or function in _MEMORY:
            self._doubt(_DRAWS if has_drawn else f"it uses `{name_of(function)}`")
            axes = axes or ()  # the rows are found again where they are spread
        elif axes is None and not mixer and self._picks_own_rows(function, sources):
            self._doubt("it picks rows by their numbers")
        elif axes is None:
            mixer = mixer or name_of(function)
            self._judge_mixing(mixer, returned, leaves_a_trace=bool(edits) and bool(edited_by(function, args, kwargs)))
        tensors = results_of(function, args, returned)
        results = [self._note_result(tensor, sources, mixer) for tensor in tensors]
        self._place(function, tensors, results, axes or (), first_shape)
        self._note_step(Step(function, description, results, edits), sources)
        return returned

    def _origin_of(self, tensor: Tensor) -> Result:
        if (result := self._origins.find(tensor)) is not None:
            return result
        result = Result(_shape_of(tensor), self._spread_axis(tensor))
        self._origins.note(tensor, result)
        if id(tensor) not in self._places:
            self.has_met_strangers |= id(tensor) not in self.snapshot.tensors
            self._doubt("it uses a tensor that is no attribute of the model's, and that no operator has made")
        elif is_stand_in(tensor):
            self._doubt("it reads rows that an earlier call has stored")
        elif not can_fingerprint(tensor):
            self._doubt(_SPECIAL)
        else:
            self.trace.state[self._places[id(tensor)]] = result
        return result

    def _spread_axis(self, tensor: Tensor) -> int | None:
        """Where a tensor that could not be followed seems to have the rows. It only serves to find a ``difference``."""
        parts = tensor._parts if is_stand_in(tensor) else None
        return parts.axis if parts and has_batch(parts.shape, parts.axis, self.trace.rows) else None

    def _keep_state(self, function: Any, operands: Sequence[Tensor], edited: Sequence[Tensor]) -> list[int]:
        """Before an operator: save what it will edit of all that was there before the call. Returns those slots."""
        if function in _BACKWARDS:
            self.snapshot.keep_gradients()
        slots = []
        for tensor in edited:
            memory = _memory_of([tensor])
            if memory & self._argument_memory:
                self._doubt("it edits an argument")
            elif not memory & self._state_memory:
                continue
            elif not memory & self._own_memory:
                self._doubt("it edits a tensor that all replicas would share")
            self.snapshot.keep([whole_of(tensor)])
            slots.append(list(map(id, operands)).index(id(tensor)))
        return slots

    def _picks_own_rows(self, function: Any, sources: dict[int, Result]) -> bool:
        """Whether this looks like ``h[arange(len(h)), last]``, which makes no ``difference``."""
        indices = [source for source in sources.values() if source.axis is None]
        return function is Tensor.__getitem__ and not self._row_numbers.isdisjoint([*indices, *ancestors_of(indices)])

    def _judge_mixing(self, mixer: str, returned: Any, *, leaves_a_trace: bool) -> None:
        """A mixed tensor makes a difference only if it reaches the output or the state. A check for NaN makes none."""
        reason = _mixes(mixer)
        is_in_python = not (find(returned, Tensor) or isinstance(returned, bool | str | None))
        self._differs(reason) if leaves_a_trace or is_in_python else self._doubt(reason)

    def _note_result(self, tensor: Tensor, sources: dict[int, Result], mixer: str | None) -> Result:
        result = Result(_shape_of(tensor), parents=list(sources.values()))
        self._origins.note(tensor, result)
        if is_stand_in(tensor):
            tensor._parts.on_measure = functools.partial(self._sizes.note, result)
        if mixer:
            self._tracker.mixed[result] = mixer
        return result

    def _place(
        self, function: Any, tensors: list[Tensor], results: list[Result], axes: tuple[int, ...], shape: Sequence[int]
    ) -> None:
        for index, (tensor, result) in enumerate(zip(tensors, results, strict=True)):
            if result in self._tracker.mixed:
                continue
            axis = axes[min(index, len(axes) - 1)] if axes else None
            if axis is None and self.doubt and any(map(self._tracker.has_rows, result.parents)):
                axis = self._spread_axis(tensor)
            self._tracker.place(function, result, axis, shape)
            if self._tracker.has_rows(result) and tensor.device != self._device_0:
                self._doubt(_ESCAPES)

    def _note_step(self, step: Step, sources: dict[int, Result]) -> None:
        self.reads_arguments |= any(source in self.trace.arguments for source in sources.values())
        if UNKNOWN in step.arguments:
            self._doubt(f"`{name_of(step.function)}` gets an argument that cannot be compared")
        if step.function is torch.arange and step.results[0].shape == (self.trace.rows,):
            self._row_numbers.add(step.results[0])
        rule = RULES.get(step.function)
        if rule and rule.is_view and any(map(self._tracker.has_rows, sources.values())):
            # `x[:100]` and `x.split(100)` leave a batch whole only while it is that small.
            numbers = (abs(item) for item in step.arguments if type(item) is int)
            self.trace.depends_on_size |= max(numbers, default=0) >= self.trace.rows
        self.trace.steps.append(step)

    def _judge_output(self, output: Any) -> None:
        dim = self._placement.dim
        results = self._returned
        for tensor in tensors_among(output):
            results.append(result := self._origin_of(tensor))
            self.returns_rows |= result.axis is not None
            self.reads_arguments |= result in self.trace.arguments
            is_on_dim = has_batch(result.shape, dim, self.trace.rows)
            if result in self._tracker.mixed:
                self._differs(_mixes(self._tracker.mixed[result]))
            elif is_on_dim and result.axis == dim % tensor.ndim:
                self._tracker.confirm(result)
            elif not (is_on_dim and result.axis is None and self.doubt):  # or its rows could not be followed
                self._differs(f"an output of shape {tuple(result.shape)} does not have the batch on dim {dim}")
            if type(tensor) not in (Tensor, Sharded, Cover) or attributes_of(tensor):  # type: ignore[arg-type]
                self._doubt("an output has a class or attributes of its own")
            if _memory_of([tensor]) & (self._argument_memory | self._state_memory):
                self._doubt("an output shares memory with an argument or with the model")
        if not self.doubt:
            self.trace.output = self._origins.describe([output], [])
        if UNKNOWN in self.trace.output or not all(_can_be_gathered(item) for item in self.trace.output):
            self._doubt("the output holds an object that gather cannot join")
        if not ancestors_of(results).isdisjoint(results) or len(results) < len(tensors_in(output)):
            self._doubt("one output is another, or is computed from it")

    def _judge_writes(self, ends: list[int]) -> None:
        """``ends`` has the ids of the tensors among the arguments and the outputs."""
        positions = dict(zip(self._model.modules, itertools.count()))
        behind_outputs = ancestors_of(self._returned)
        for owner, name, old, new in self._writes():
            results = {path: self._origin_of(tensor) for path, tensor in tensors_in(new).items()}
            for path, result in results.items():
                place = positions.get(id(owner), -1), name, path
                if result in self._tracker.mixed:
                    self._differs(_mixes(self._tracker.mixed[result]))
                elif self._tracker.has_rows(result):
                    self._judge_stored_rows(owner, place)
                    if not path and id(new) in ends:
                        self.trace.aliases[place] = ends.index(id(new))
                elif result in behind_outputs and tensors_in(new)[path].grad_fn and not has_torchs_hook(owner):
                    self._doubt(f"it keeps `{name}`, of whose gradient each replica would have only a part")
                elif not tensors_in(old) and id(owner) in positions:
                    self.trace.state[place] = result
                    for step_result in (result, *ancestors_of([result])):
                        step_result.is_lazy = True
            if not self.doubt:
                self.trace.writes[id(owner), name] = self._origins.describe_write(old, new)
                self.trace.axes[id(owner), name] = {
                    path: result.axis if self._tracker.has_rows(result) else None for path, result in results.items()
                }

    def _judge_stored_rows(self, owner: Any, place: Place) -> None:
        name = place[1]
        if any(other[:2] == place[:2] and not result.is_lazy for other, result in self.trace.state.items()):
            self._doubt(f"it carries `{name}` from call to call, with a value for each row")
        elif is_tensor(owner) or name not in vars(owner):
            self._doubt(f"it keeps rows in `{name}`, which is no plain attribute of a module")

    def _writes(self) -> Iterator[tuple[Any, str, Any, Any]]:
        """The owner, the name, the old value and the new one of each write that replicas can make too."""
        modules = self._model.modules.values()
        owners: dict[int, Any] = {id(vars(owner)): owner for owner in (*modules, *self._model.weights())}
        owners |= {id(getattr(module, _torch.BUFFERS)): module for module in modules}
        buffer_marks = {id(vars(module).get(_torch.NON_PERSISTENT)) for module in modules}
        for holder, contents in self.snapshot.changes():
            if id(holder) in owners:
                owner, before = owners[id(holder)], as_dict(contents)
                for name in differing_names(holder, before):
                    if name not in BOOKKEEPING:
                        yield owner, name, old_value(owner, name, before), holder.get(name, MISSING)
            elif id(holder) not in buffer_marks:
                self._doubt(f"it edits a {type(holder).__name__} that replicas would share, or the model's structure")


def has_batch(shape: Sequence[int], axis: int, rows: int) -> bool:
    """Whether that axis could have the batch, with one or several entries for each row."""
    return bool(rows) and -len(shape) <= axis < len(shape) and shape[axis] > 0 and shape[axis] % rows == 0


def old_value(owner: Any, name: str, before: dict[str, Any]) -> Any:
    """What the attribute read as before it was written. A counter may start from a value of its class."""
    return before[name] if name in before else inspect.getattr_static(type(owner), name, MISSING)


def results_of(function: Any, args: Sequence[Any], returned: Any) -> list[Tensor]:
    if isinstance(returned, Tensor):
        return [returned]
    return [args[0]] if function is Tensor.__setitem__ else find(returned, Tensor)


def _places_in(model: Model) -> dict[int, Place]:
    """Where the model's buffers and plain tensors are, by their ids. Those in other objects have no place."""
    places: dict[int, Place] = {}
    for position, module in enumerate(model.modules.values()):
        attributes = {name: value for name, value in vars(module).items() if name not in BOOKKEEPING}
        for table in (getattr(module, _torch.BUFFERS), attributes):
            for name, value in table.items():
                for path, tensor in tensors_in(value).items():
                    places.setdefault(id(tensor), (position, name, path))
    return places


def _shape_of(tensor: Tensor) -> torch.Size:
    return torch.Size() if _torch.is_uninitialized(type(tensor)) or tensor.is_nested else tensor.shape


def _mixes(operator: str) -> str:
    return f"`{operator}` may look across the batch"


def _edited(function: Any, args: Any, kwargs: Any, operands: Sequence[Tensor]) -> list[Tensor]:
    """An operator that we do not know may update statistics without saying so, as batch norm does."""
    rule = RULES.get(function)
    edited = edited_by(function, args, kwargs)
    if rule is None and function not in HANDLERS:
        return edited or [tensor for tensor in operands if not isinstance(tensor, nn.Parameter)]
    if rule is None or not rule.writes:
        return edited
    given = dict(zip(rule.positions, args, strict=False)) | dict(enumerate(args)) | kwargs
    is_editing = rule.writes_if is None or given.get(rule.writes_if)
    return edited or find([given.get(key) for key in rule.writes if is_editing], Tensor)


def _memory_of(tensors: Sequence[Tensor]) -> set[int | None]:
    """A tensor without plain memory is known by itself."""
    return {
        id(tensor) if is_stand_in(tensor) or _torch.is_uninitialized(type(tensor)) else _torch.storage_key(tensor)
        for tensor in tensors
    } - {None}


def _can_be_gathered(item: Any) -> bool:
    """For an item of a description. Gather would rebuild another class of container by guessing at its constructor."""
    if not isinstance(item, type) or item in (tuple, list, dict, OrderedDict):
        return True
    return dataclasses.is_dataclass(item) or hasattr(item, "_make") or item.__module__ == "torch.return_types"
