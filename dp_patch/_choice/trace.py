"""A forward as a list of steps, in words that do not depend on the device or on the number of rows.

Note [Judged and watched calls]

The first call of a kind is exact. A *judge* follows the batch's rows through it, asks each operator's rule whether a
row meets another, and writes down the steps as a :class:`Trace`. That shows that the *operators* treat rows
independently. It cannot show what the *Python* around them does with ``len(x)``, a counter or a global.

So a replica that runs a later call is *watched*. It has to take the same steps, in the same order, on the results of
the same earlier steps, and then return and write the same. It sees fewer rows than the judge did. If its constants and
its path are the same all the same, they do not depend on the number of rows. It may ask for sizes only where the judged
call did, or a path could open that a shard is too short to take. Only lengths may differ, where they follow the shard
or the arguments' other axes.

A replica that leaves the trace is stopped before the operator runs. The call is then *taken back*: a snapshot undoes
what was edited in place, the replicas' other writes are dropped, and the call runs again as an exact one.

Tensors are compared by where they come from. A *description* is a flat list of values in which each tensor is the
:class:`Result` that it was in the judged call, so two descriptions are compared as lists.
"""

import dataclasses
import enum
import numbers
import weakref
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dp_patch import _python, _torch
from dp_patch._common.values import MISSING, Path, fields_of, is_container, items_of
from dp_patch._sharded.geometry import with_length
from dp_patch._sharded.table import RULES, functions_named


def functions(names: str) -> frozenset[Any]:
    return frozenset(function for name in names.split() for function in functions_named(name))


NO_STEPS = frozenset({_torch.SET_GRAD_MODE, *(function for function, rule in RULES.items() if rule.is_query)})
SIZE_QUERIES = functions("Tensor.shape Tensor.size Tensor.__len__ Tensor.nelement Tensor.nbytes Tensor.stride numel")
RESHAPES = functions("view reshape unflatten view_as reshape_as")
FACTORIES = functions("zeros ones empty full rand randn new new_zeros new_ones new_empty new_full")
REPEATS = functions("expand expand_as broadcast_to repeat tile")
# Where an operator has the lengths of its result among its arguments. The result's shape is compared in their place.
_LENGTHS = {
    **dict.fromkeys(functions("torch.zeros torch.ones torch.empty torch.rand torch.randn"), slice(0, None)),
    **dict.fromkeys(functions("view reshape expand broadcast_to repeat tile"), slice(1, None)),
    **dict.fromkeys(functions("new_zeros new_ones new_empty"), slice(1, None)),
    **dict.fromkeys(functions("torch.full"), slice(0, 1)),
    **dict.fromkeys(functions("new_full"), slice(1, 2)),
    **dict.fromkeys(functions("unflatten"), slice(2, 3)),
}
_CONSTANTS = frozenset(
    {int, float, bool, str, type(None), type(...), type(MISSING), torch.dtype, torch.layout, torch.memory_format}
)
_DEEPEST = 8
_MOST_SIZES = 8
_OWN_DEVICE = "the device of the call"
UNKNOWN = object()  # in a description, for a value that cannot be compared

Description = list[Any]
Place = tuple[int, str, Path]  # of a tensor in a model: its module's number, the name, and the way through containers


@dataclass(eq=False, slots=True)
class Result:
    """A tensor of the judged call: an argument, one of the model's, or a step's. It stands for that in descriptions.

    Attributes:
        axis: on which it has the batch's rows, if it does.
        mixing: if it comes from several rows, the doubt that names the operator which has mixed them.
        is_lazy: it only serves to fill an attribute that was empty, so later calls need not compute it.
        was_measured: the forward has asked for its size.
    """

    shape: torch.Size
    axis: int | None = None
    parents: Sequence["Result"] = ()
    mixing: str | None = None
    is_lazy: bool = False
    was_measured: bool = False


class Step(NamedTuple):
    """One operator. ``edits`` has the slots of the operands that it edits, and that the call has not made."""

    function: Any
    arguments: Description
    results: Sequence[Result] = ()
    edits: Sequence[int] = ()

    def without_tensors(self) -> Description:
        return [self.function, *(item for item in self.arguments if type(item) is not Result)]


class Write(NamedTuple):
    """A value that the forward has given to an attribute, a buffer, or an attribute of a weight.

    Attributes:
        increase: what that has added, if it is a number and was one or nothing.
        is_count: it has changed a number into another.
    """

    value: Description
    increase: Any
    is_count: bool


Writes = dict[tuple[int, str], Write]  # by the id of the module or the weight, and the name


@dataclass
class Trace:
    """A call that replicas can repeat.

    Attributes:
        state: the model's tensors that the forward has used, and those that it has put into empty attributes.
        aliases: the attributes that it has set to an argument or an output, each with that tensor's number among those.
        axes: for each of the writes, the axis on which each tensor in the value has the rows, by its path.
        depends_on_size: the forward asks for the length of the batch, or names a number of rows.
        was_repeated: replicas have taken its steps.
    """

    rows: int
    arguments: list[Result] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    output: Description = field(default_factory=list)
    state: dict[Place, Result] = field(default_factory=dict)
    aliases: dict[Place, int] = field(default_factory=dict)
    writes: Writes = field(default_factory=dict)
    axes: dict[tuple[int, str], dict[Any, int | None]] = field(default_factory=dict)
    depends_on_size: bool = False
    was_repeated: bool = False
    _shapes: dict[int, dict[Result, torch.Size]] = field(default_factory=dict)

    def shapes_for(self, rows: int) -> dict[Result, torch.Size]:
        """Those of the steps' results on a shard with this many rows."""
        shapes = self._shapes.get(rows)
        if shapes is None:
            shapes = {result: result.shape for step in self.steps for result in step.results}
            for result, shape in shapes.items():
                if result.axis is not None:
                    shapes[result] = with_length(shape, result.axis, shape[result.axis] // self.rows * rows)
            self._shapes = {**self._shapes, rows: shapes} if len(self._shapes) < _MOST_SIZES else {rows: shapes}
        return shapes


class Origins:
    """Which :class:`Result` each tensor of a running forward is. It keeps none of them alive."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.known: dict[int, tuple[weakref.ref[Tensor], Result]] = {}
        self._holders_before: dict[int, int] = {}

    def note(self, tensor: Tensor, result: Result) -> None:
        self.known[id(tensor)] = weakref.ref(tensor), result

    def find(self, tensor: Tensor) -> Result | None:
        entry = self.known.get(id(tensor))
        return entry[1] if entry and entry[0]() is tensor else None

    def describe_step(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Description:
        if function in _LENGTHS:
            args = list(args)
            del args[_LENGTHS[function]]
        return self.describe((*args, *kwargs.values()), [torch.is_grad_enabled(), *kwargs])

    def describe(self, values: Iterable[Any], description: Description, depth: int = 0) -> Description:
        """Add the values, flattened."""
        for value in values:
            kind = type(value)
            if kind in _CONSTANTS:
                description.append(value)
            elif (entry := self.known.get(id(value))) and entry[0]() is value:  # `find`, without a call for each tensor
                description.append(entry[1])
            elif kind is torch.device:
                description.append(_OWN_DEVICE if value == self._device else value)
            elif depth < _DEEPEST and (items := _items_in(value)) is not None:
                description.append(kind)
                self.describe(items, description, depth + 1)
            else:
                description.append(value if issubclass(kind, numbers.Number | enum.Enum) else UNKNOWN)
        return description

    def describe_write(self, old: Any, new: Any) -> Write:
        was_number = type(old) in (int, float)
        increase = None
        if type(new) in (int, float) and (was_number or old is None or old is MISSING):
            increase = new - old if was_number else new
        return Write(self.describe([new], []), increase, is_count=was_number and bool(increase))

    def count_holders(self) -> None:
        """Before the forward, while only its arguments are known."""
        self._holders_before = {key: _torch.count_holders(entry[0]) for key, entry in self.known.items()}

    def has_any_escaped(
        self, output: list[Any], returned: Description, writes: Writes, state: Container[int] | None = None
    ) -> bool:
        """Whether anything holds rows, other than the one item of ``output`` and the values that were written.

        Args:
            state: the ids of the tensors that the model had. If they are given, every other tensor counts like rows. A
                replica could else find its own from an earlier call in a ``threading.local``, which the program has
                cleared only for the calling thread.
        """
        items = chain(returned, *(write.value for write in writes.values()))
        places = Counter(item for item in items if type(item) is Result)
        for key, (reference, result) in self.known.items():
            counts = result.axis is not None or (state is not None and key not in state)
            is_alive = counts and reference() is not None
            if is_alive and _torch.count_holders(reference) > places[result] + self._holders_before.get(key, 0):
                return True
        # The list and the argument make two references. A third is the program's, to a container with the rows.
        return bool(places) and bool(_items_in(output[0])) and _python.count_references(output[0]) > 2


def _items_in(value: Any) -> list[Any] | None:
    kind = type(value)
    if kind is slice:
        return [value.start, value.stop, value.step]
    if kind is torch.Size:
        return list(value)
    if not (is_container(value) or dataclasses.is_dataclass(kind)):
        return None
    items = items_of(value) if is_container(value) else []
    keys = list(value) if issubclass(kind, dict) else []
    fields = {} if kind in (tuple, list, dict) else fields_of(value)
    return [*keys, *items, *fields, *fields.values()]


def ancestors_of(results: Iterable[Result]) -> set[Result]:
    """All that these were computed from."""
    pending = [parent for result in results for parent in result.parents]
    found: set[Result] = set()
    while pending:
        if (result := pending.pop()) not in found:
            found.add(result)
            pending += result.parents
    return found
