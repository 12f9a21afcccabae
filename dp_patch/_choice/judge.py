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
from dp_patch._choice.rows import RowTracker, sources_of
from dp_patch._choice.surroundings import state_beside
from dp_patch._choice.trace import UNKNOWN, Origins, Place, Result, Step, Trace, ancestors_of
from dp_patch._common.arguments import Arguments, tensors_among
from dp_patch._common.placement import Placement
from dp_patch._common.snapshot import Snapshot, as_dict, classes_with_state
from dp_patch._common.values import MISSING, Path, is_tensor
from dp_patch._common.walk import tensors_in
from dp_patch._exact.arguments import edited_by
from dp_patch._exact.call import call as exact_call
from dp_patch._exact.device_count import DeviceCount
from dp_patch._exact.log import name_of
from dp_patch._exact.model import Model
from dp_patch._exact.scope import CallScope, current_mode
from dp_patch._replicas.parameter import MARKS
from dp_patch._replicas.tables import differing_names
from dp_patch._replicas.tracker import BOOKKEEPING
from dp_patch._sharded import dispatch
from dp_patch._sharded.operands import find, is_dense
from dp_patch._sharded.table import HANDLERS, RULES
from dp_patch._sharded.tensor import Cover, Sharded, attributes_of, is_stand_in, whole_of
from dp_patch._transport.fingerprint import can_fingerprint

_BACKWARDS = (Tensor.backward, torch.autograd.backward)
_MEMORY = (Tensor.data_ptr, Tensor.untyped_storage, Tensor.storage_offset)
_DRAWS = "it draws random numbers"
_EDITS_SHARED = "it edits a tensor that all replicas would share"
_SPECIAL = "the model has a tensor of a special class or layout"
_ESCAPES = "rows of the batch are kept outside the model, or leave the devices"

Assignment = tuple[Any, str, Any, Any]  # the module or the weight, the name, the old value and the new one


class _SizeQueries:
    """Tells the program's questions about sizes from our own. Spread tensors keep it, so it holds nothing else."""

    is_program_running = True

    def note(self, result: Result) -> None:
        result.was_measured |= self.is_program_running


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

    def __init__(self, model: Model, arguments: Arguments, rows: int, placement: Placement) -> None:
        self.trace = Trace(rows)
        self.difference: str | None = None
        self.reads_arguments = self.has_met_strangers = self.returns_rows = False
        self._model = model
        self._modules = list(model.modules.values())
        self._arguments = arguments
        self._placement = placement._replace(output_device=None)
        self._device_0 = placement.devices[0]
        self._origins = Origins(self._device_0)
        self._tracker = RowTracker(max(rows, 2), self._device_0)
        self._sizes = _SizeQueries()
        self._places = _places_in(self._modules)
        self._row_numbers: set[Result] = set()
        classes = classes_with_state(map(type, self._modules))
        self.snapshot = Snapshot(self._device_0, self._modules, self._arguments, classes)
        self.doubt: str | None = self.snapshot.blind_spot
        if not all(map(can_fingerprint, model.parameters.values())):
            self._doubt(_SPECIAL)
        self._note_arguments()
        self._earlier_memory = self._find_earlier_memory()

    def run(self) -> Any:
        """The output, which may be spread."""
        beside = state_beside(self._modules)
        self._origins.count_holders()
        chosen = DeviceCount(self._model, self._arguments, self._placement, uses_all=True)
        # In a list, so that counting the references to it can tell whether the program has kept it.
        output = [exact_call(self._model, self._forward, self._arguments, self._placement, chosen)]
        self._judge_writes(output[0], self._judge_output(output[0]))
        if self.snapshot.generators.have_moved():
            self._doubt(_DRAWS)
        if state_beside(self._modules) != beside:
            self._doubt("it advances a global counter or a generator")
        self._tracker.end_trials()
        results = itertools.chain(self.trace.arguments, *(step.results for step in self.trace.steps))
        self.trace.depends_on_size |= any(result.was_measured and result.axis is not None for result in results)
        if not self.doubt and self._origins.has_any_escaped(output, self.trace.output, self.trace.writes):
            self._doubt(_ESCAPES)
        return output[0]

    def _doubt(self, reason: str | None) -> None:
        self.doubt = self.doubt or reason

    def _differs(self, reason: str) -> None:
        self._doubt(reason)
        self.difference = self.difference or reason

    def _note_arguments(self) -> None:
        rows = self.trace.rows
        dim = self._placement.dim
        for tensor in tensors_in(self._arguments).values():  # those that scatter reaches
            is_plain = type(tensor) is Tensor and is_dense(tensor) and not tensor.is_nested
            result = Result(_shape_of(tensor))
            if not is_plain or tensor.device != self._device_0 or vars(tensor):
                self._doubt("an argument is no plain tensor on device 0")
            if self._has_batch(result.shape, dim) and result.shape[dim] == rows:
                result.axis = dim % tensor.ndim
            elif result.shape:
                self._differs(f"an argument of shape {tuple(result.shape)} does not have the batch on dim {dim}")
            self.trace.arguments.append(result)
            self._origins.note(tensor, result)
        if not rows:
            self._differs("it has no tensor argument that stock could split")

    def _find_earlier_memory(self) -> dict[int, str | None]:
        """The memory of all tensors that are there before the call, each with the doubt that an edit would raise."""
        arguments = tensors_among(self._arguments, in_objects=True)
        if len(arguments) != len(self.trace.arguments):
            self._doubt("an object among its arguments holds tensors, or it gets one tensor twice")
        attributes = (value for module in self._modules for value in vars(module).values())
        # The snapshot has no weight of a lazy module, which the call is yet to make.
        own = [value for value in (*self._model.weights(), *attributes) if id(value) in self.snapshot.tensors]
        return {
            **{_memory_of(tensor): _EDITS_SHARED for tensor in self.snapshot.tensors.values()},
            **{_memory_of(tensor): None for tensor in own if tensor.device == self._device_0},
            **{_memory_of(tensor): "it edits an argument" for tensor in arguments},
        }

    def _has_batch(self, shape: Sequence[int], axis: int) -> bool:
        """Whether that axis could have the batch, with one or several entries for each row."""
        rows = self.trace.rows
        return bool(rows) and -len(shape) <= axis < len(shape) and shape[axis] > 0 and shape[axis] % rows == 0

    def _forward(self, /, *args: Any, **kwargs: Any) -> Any:
        mode = current_mode()
        assert mode is not None
        scope = mode.scope
        try:
            scope.dispatch = self._dispatch
            return self._model.source(*args, **kwargs)
        finally:
            scope.dispatch = dispatch.run_operator
            self._sizes.is_program_running = False
            if scope.has_run_unseen_code or scope.obstacles:
                self._doubt("it runs code that cannot be followed, such as an autograd.Function or compiled code")

    def _dispatch(self, function: Any, types: Any, args: Any, kwargs: Any, scope: CallScope) -> Any:
        try:
            self._sizes.is_program_running = False
            if function in trace.SIZE_QUERIES and args:
                result = self._origin_of(args[0])
                result.was_measured = True
                self.reads_arguments |= result in self.trace.arguments
            run = dispatch.run_operator if function in trace.NO_STEPS else self._run_step
            return run(function, types, args, kwargs, scope)
        finally:
            self._sizes.is_program_running = True

    def _run_step(self, function: Any, types: Any, args: Any, kwargs: Any, scope: CallScope) -> Any:
        if _torch.has_saved_tensor_hooks():
            self._doubt("it has saved-tensor hooks, as a checkpoint does")
        operands = find((args, kwargs), Tensor)
        edits = self._keep_state(function, args, kwargs, operands)
        sources = sources_of(function, map(self._origin_of, operands))
        parents = list(sources.values())
        description = [] if self.doubt else self._origins.describe_step(function, args, kwargs)
        mixing = next((parent.mixing for parent in parents if parent.mixing), None)
        axes = () if mixing else self._tracker.axes_after(function, args, kwargs, sources)
        first_shape = _shape_of(operands[0]) if operands else ()
        generator = _torch.generator_of(self._device_0)
        state_before = _torch.state_bytes(generator)
        try:
            returned = dispatch.run_operator(function, types, args, kwargs, scope)
        except Exception:
            self._doubt("an operator has raised an error")
            raise

        # The first three cannot be followed, yet need not mix rows. Those are found again where they are spread.
        if _torch.state_bytes(generator) != state_before:
            self._doubt(_DRAWS)
        elif (function in HANDLERS and function != _torch.set_data) or function in _MEMORY:
            self._doubt(f"it uses `{name_of(function)}`")
        elif axes is None and self._picks_own_rows(function, parents):
            self._doubt("it picks rows by their numbers")
        elif axes is None or mixing:
            mixing = mixing or f"`{name_of(function)}` may look across the batch"
            # A mixed tensor makes a difference only once it reaches Python, the state or the output. A check for NaN,
            # whose result is a truth value, makes none.
            reaches_python = not (find(returned, Tensor) or isinstance(returned, bool | str | None))
            reaches_state = edits and edited_by(function, args, kwargs)
            note = self._differs if reaches_python or reaches_state else self._doubt
            note(mixing)

        results = []
        for index, tensor in enumerate(results_of(function, args, returned)):
            result = Result(_shape_of(tensor), parents=parents, mixing=mixing)
            results.append(result)
            self._origins.note(tensor, result)
            if is_stand_in(tensor):
                tensor._parts.on_measure = functools.partial(self._sizes.note, result)
            if not mixing:
                self._place(function, tensor, result, axes[min(index, len(axes) - 1)] if axes else None, first_shape)
        self._note_step(Step(function, description, results, edits), parents)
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
        return parts.axis if parts and self._has_batch(parts.shape, parts.axis) else None

    def _keep_state(self, function: Any, args: Any, kwargs: Any, operands: Sequence[Tensor]) -> list[int]:
        """Before an operator: save what it will edit of all that was there before the call. Returns those slots."""
        if function in _BACKWARDS:
            self.snapshot.keep_gradients()
        slots = []
        for tensor in _edited(function, args, kwargs, operands):
            if (memory := _memory_of(tensor)) in self._earlier_memory:
                self._doubt(self._earlier_memory[memory])
                self.snapshot.keep([whole_of(tensor)])
                slots.append(list(map(id, operands)).index(id(tensor)))
        return slots

    def _picks_own_rows(self, function: Any, parents: Sequence[Result]) -> bool:
        """Whether this looks like ``h[arange(len(h)), last]``, which makes no ``difference``."""
        indices = [parent for parent in parents if parent.axis is None]
        return function is Tensor.__getitem__ and not self._row_numbers.isdisjoint([*indices, *ancestors_of(indices)])

    def _place(self, function: Any, tensor: Tensor, result: Result, axis: int | None, shape: Sequence[int]) -> None:
        if axis is None and self.doubt and any(map(self._tracker.has_rows, result.parents)):
            axis = self._spread_axis(tensor)
        self._tracker.place(function, result, axis, shape)
        if self._tracker.has_rows(result) and tensor.device != self._device_0:
            self._doubt(_ESCAPES)

    def _note_step(self, step: Step, parents: Sequence[Result]) -> None:
        self.reads_arguments |= any(parent in self.trace.arguments for parent in parents)
        if UNKNOWN in step.arguments:
            self._doubt(f"`{name_of(step.function)}` gets an argument that cannot be compared")
        if step.function is torch.arange and step.results[0].shape == (self.trace.rows,):
            self._row_numbers.add(step.results[0])
        rule = RULES.get(step.function)
        if rule and rule.is_view and any(map(self._tracker.has_rows, parents)):
            # `x[:100]` and `x.split(100)` leave a batch whole only while it is that small.
            numbers = (abs(item) for item in step.arguments if type(item) is int)
            self.trace.depends_on_size |= max(numbers, default=0) >= self.trace.rows
        self.trace.steps.append(step)

    def _judge_output(self, output: Any) -> set[Result]:
        """Returns all that the output is computed from."""
        dim = self._placement.dim
        results = []
        for tensor in tensors_among(output):
            result = self._origin_of(tensor)
            results.append(result)
            self.returns_rows |= result.axis is not None
            self.reads_arguments |= result in self.trace.arguments
            is_on_dim = self._has_batch(result.shape, dim)
            if result.mixing:
                self._differs(result.mixing)
            elif is_on_dim and result.axis == dim % tensor.ndim:
                self._tracker.decide([result], have_rows=True)
            elif not (is_on_dim and result.axis is None and self.doubt):  # or its rows could not be followed
                self._differs(f"an output of shape {tuple(result.shape)} does not have the batch on dim {dim}")
            if type(tensor) not in (Tensor, Sharded, Cover) or attributes_of(tensor):  # type: ignore[arg-type]
                self._doubt("an output has a class or attributes of its own")
            if _memory_of(tensor) in self._earlier_memory:
                self._doubt("an output shares memory with an argument or with the model")
        if not self.doubt:
            self.trace.output = self._origins.describe([output], [])
        if not all(map(_can_be_gathered, self.trace.output)):
            self._doubt("the output holds an object that gather cannot join")
        ancestors = ancestors_of(results)
        if not ancestors.isdisjoint(results) or len(results) < len(tensors_in(output)):
            self._doubt("one output is another, or is computed from it")
        return ancestors

    def _judge_writes(self, output: Any, behind_output: set[Result]) -> None:
        positions = dict(zip(self._model.modules, itertools.count()))
        ends = list(map(id, tensors_at_ends(self._arguments, output)))
        for owner, name, old, new in self._writes():
            axes: dict[Path, int | None] = {}
            for path, tensor in tensors_in(new).items():
                result = self._origin_of(tensor)
                place = positions.get(id(owner), -1), name, path
                axes[path] = None
                if result.mixing:
                    self._differs(result.mixing)
                elif self._tracker.has_rows(result):
                    axes[path] = result.axis
                    self._judge_stored_rows(owner, place)
                    if id(new) in ends:
                        self.trace.aliases[place] = ends.index(id(new))
                elif result in behind_output and tensor.grad_fn and not has_torchs_hook(owner):
                    self._doubt(f"it keeps `{name}`, of whose gradient each replica would have only a part")
                elif not tensors_in(old) and id(owner) in positions:
                    self.trace.state[place] = result
                    for step_result in (result, *ancestors_of([result])):
                        step_result.is_lazy = True
            if not self.doubt:
                self.trace.writes[id(owner), name] = self._origins.describe_write(old, new)
                self.trace.axes[id(owner), name] = axes

    def _judge_stored_rows(self, owner: Any, place: Place) -> None:
        name = place[1]
        if any(other[:2] == place[:2] and not result.is_lazy for other, result in self.trace.state.items()):
            self._doubt(f"it carries `{name}` from call to call, with a value for each row")
        elif is_tensor(owner) or name not in vars(owner):
            self._doubt(f"it keeps rows in `{name}`, which is no plain attribute of a module")

    def _writes(self) -> Iterator[Assignment]:
        """Those that replicas can make too. Any other write raises a doubt."""
        owners: dict[int, Any] = {id(vars(owner)): owner for owner in (*self._modules, *self._model.weights())}
        owners |= {id(getattr(module, _torch.BUFFERS)): module for module in self._modules}
        buffer_marks = {id(vars(module).get(_torch.NON_PERSISTENT)) for module in self._modules}
        for holder, contents in self.snapshot.changes():
            if id(holder) in owners:
                yield from writes_to(owners[id(holder)], holder, as_dict(contents))
            elif id(holder) not in buffer_marks:
                self._doubt(f"it edits a {type(holder).__name__} that replicas would share, or the model's structure")


def writes_to(owner: Any, table: dict[str, Any], before: dict[str, Any]) -> Iterator[Assignment]:
    """The entries that have changed in one of the tables of a module or a weight."""
    for name in differing_names(table, before):
        if name not in BOOKKEEPING and name not in MARKS:
            # A counter may start from a value of its class.
            old = before[name] if name in before else inspect.getattr_static(type(owner), name, MISSING)
            yield owner, name, old, dict.get(table, name, MISSING)


def tensors_at_ends(arguments: Any, output: Any) -> list[Tensor]:
    """Those that a call gets and returns, as ``Trace.aliases`` numbers them."""
    return [*tensors_in(arguments).values(), *tensors_among(output)]


def results_of(function: Any, args: Sequence[Any], returned: Any) -> list[Tensor]:
    if isinstance(returned, Tensor):
        return [returned]
    return [args[0]] if function is Tensor.__setitem__ else find(returned, Tensor)


def _places_in(modules: Sequence[nn.Module]) -> dict[int, Place]:
    """Where the model's weights and plain tensors are, by their ids. Those in other objects have no place."""
    places: dict[int, Place] = {}
    for position, module in enumerate(modules):
        attributes = {name: value for name, value in vars(module).items() if name not in BOOKKEEPING}
        for table in (_torch.own_weights(module), attributes):
            for name, value in table.items():
                for path, tensor in tensors_in(value).items():
                    places.setdefault(id(tensor), (position, name, path))
    return places


def _shape_of(tensor: Tensor) -> torch.Size:
    return torch.Size() if _torch.is_uninitialized(type(tensor)) or tensor.is_nested else tensor.shape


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


def _memory_of(tensor: Tensor) -> int:
    """A tensor without plain memory is known by itself."""
    if is_stand_in(tensor) or _torch.is_uninitialized(type(tensor)):
        return id(tensor)
    return _torch.storage_key(tensor) or id(tensor)


def _can_be_gathered(item: Any) -> bool:
    """For an item of a description. Gather would rebuild another class of container by guessing at its constructor."""
    if not isinstance(item, type) or item in (tuple, list, dict, OrderedDict):
        return item is not UNKNOWN
    return dataclasses.is_dataclass(item) or hasattr(item, "_make") or item.__module__ == "torch.return_types"
