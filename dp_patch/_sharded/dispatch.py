"""Running an operator that may have spread operands: by its rule's plan, or else on whole tensors.

There are three levels of knowledge, and each is exact. A plan runs on the parts. An operator whose rule does not
apply reads gathered copies. An unknown one might edit or keep whatever it gets, so its operands become whole for good.
"""

import contextlib
import contextvars
import functools
import logging
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dp_patch import _torch
from dp_patch._sharded import geometry, native, subclasses
from dp_patch._sharded.operands import Operand, can_keep, describe, find, key_of, replace
from dp_patch._sharded.operation import Operation, Rule
from dp_patch._sharded.partition import Partition
from dp_patch._sharded.parts import Parts, note_edits
from dp_patch._sharded.plans import Call, NoRule, OnParts, Plan, Sharing
from dp_patch._sharded.scope import OUTSIDE, Scope
from dp_patch._sharded.table import HANDLERS, RULES, with_whole_samples
from dp_patch._sharded.tensor import (
    Cover,
    Sharded,
    is_stand_in,
    map_operands,
    operands_in,
    parts_of,
    whole_of,
    with_originals,
)
from dp_patch._sharded.work import Tally, may_multiply
from dp_patch._transport.faults import is_fault_of_machine

_logger = logging.getLogger("dp_patch")

_SYNONYMS = {"axis": "dim", "keepdims": "keepdim"}
_ORDINARY = frozenset({Sharded, Tensor, nn.Parameter})
MOST_DECISIONS = 4096  # a model needs some hundred for each shape of batch


class _Fault(NamedTuple):
    """An error of a rule or of its plan, in words, which keep no frame alive."""

    summary: str
    traceback: str


def _fault_of_rule(error: Exception) -> _Fault:
    """Raise the error that is being handled, unless whole tensors on device 0 are a fair way around it."""
    if is_fault_of_machine(error) or _torch.ends_recomputation(error):
        raise
    first_line = str(error).strip().partition("\n")[0]
    return _Fault(f"{type(error).__name__}: {first_line:.300}", traceback.format_exc())


@dataclass(slots=True)
class _Decision:
    """What is kept for all calls with one key.

    Attributes:
        plan: None if the operator gets whole tensors.
        is_known: the rule knows all the keywords.
        is_plain: nothing is spread or would be, and nothing is edited.
        is_repeatable: each device could run it on its copies of the operands, instead of being sent the result.
        is_new: the result may be a buffer that the program is going to fill.
        filling: it writes a spread operand into its first, which is plain. It could run on parts if that were split so.
        knows_graph: the plan itself notes only the uses that a gradient can come back through.
        written, kept: the slots of the operands that it edits, and of those that it edits or views.
        read: the bytes of the operands that do not come from weights alone. A view reads none.
        terms, partition: as on :class:`Operation`.
        fault: what the rule has raised, if that was not :class:`NoRule`.
    """

    plan: Plan | None = None
    is_known: bool = True
    is_plain: bool = False
    is_repeatable: bool = False
    is_new: bool = False
    filling: Sharing | None = None
    knows_graph: bool = False
    written: Sequence[int] = ()
    kept: Sequence[int] = ()
    read: int = 0
    terms: int = 0
    partition: Partition | None = None
    fault: _Fault | None = None


_decisions: dict[tuple[Any, ...], _Decision] = {}

# True in a call on device 0 alone. A spread argument or cache would else spread all that is computed from it.
gathers_operands = contextvars.ContextVar("gathers_operands", default=False)


def run(function: Any, types: Any, args: Sequence[Any], kwargs: dict[str, Any], scope: Scope = OUTSIDE) -> Any:
    if _torch.APPLY_IS_NATIVE and _torch.is_in_unseen_function():
        native.guard_gradients(operands_in((args, kwargs)), native.UNSEEN_FUNCTION)
        return run_unknown(function, args, kwargs, scope)
    if _torch.is_recording():  # a graph must hold the user's operators, and not ours on the parts
        native.show_to_recorders(operands_in((args, kwargs)))
        if function not in HANDLERS:
            return run_unknown(function, args, kwargs, scope)
    if not _ORDINARY.issuperset(types) and any(_torch.overrides_torch_function(k) for k in types if k is not Sharded):
        return subclasses.run(function, types, args, kwargs, scope)
    rule = RULES.get(function)
    if rule is None:
        handler = HANDLERS.get(function)
        return handler(scope, *args, **kwargs) if handler else run_unknown(function, args, kwargs, scope)
    if rule.is_query and args and type(args[0]) is not Sharded:
        return function(*args, **kwargs)
    # Not under a checkpoint, whose recomputation comes after the call and has to save the same tensors.
    if scope is OUTSIDE and gathers_operands.get() and not (rule.is_query or _torch.has_saved_tensor_hooks()):
        return run_unknown(function, args, kwargs, scope)

    tensors: list[Any] = []
    spread: list[Parts] = []
    try:
        positional = key_of(args, tensors, spread, scope.from_weights)
        named = (*kwargs, key_of(kwargs.values(), tensors, spread, scope.from_weights)) if kwargs else None
    except RuntimeError:  # also from a nested tensor, which has no shape
        return run_unknown(function, args, kwargs, scope)
    splitter = None if rule.is_query else scope.splitter
    for parts in spread:
        if splitter and parts.whole is None and parts.layout.partition.devices != splitter.devices:
            _gather_if_on_more_or_fewer(parts, splitter.devices, function, scope)
        if parts.whole is not None:
            plain_args, plain_kwargs = replace((args, kwargs), Sharded, _plain_if_whole)
            return _as_given(run(function, types, plain_args, plain_kwargs, scope), args)
    newest = _newest_of(spread, tensors) if len(spread) > 1 else None
    key = rule, positional, named, scope.splitter, newest
    decision = _decisions.get(key)
    if decision is None:
        with _torch.outside_selective_checkpoints():
            decision = _decide(function, rule, (args, kwargs), scope, newest)
        if can_keep(key):
            if len(_decisions) >= MOST_DECISIONS:
                _decisions.clear()
            _decisions[key] = decision
        else:
            decision.is_repeatable = False  # such an argument may have changed by then

    if decision.is_plain:
        result = function(*args, **kwargs)
    elif not decision.is_known:
        return run_unknown(function, args, kwargs, scope)
    elif _torch.is_transforming():
        scope.note_transform()
        return run_unknown(function, args, kwargs, scope)
    elif decision.filling and scope.spread_if_new(tensors[0], *decision.filling):
        return run(function, (Cover,), args, kwargs, scope)
    else:
        result = _carry_out(decision, Call(function, tensors, scope), args, kwargs, spread)
    if decision.is_repeatable:
        scope.note_repeatable(function, (args, kwargs), tensors, result)
    if decision.is_new:
        scope.note_new(result)
    elif decision.is_plain and tensors and not rule.is_view:
        scope.note_computed(tensors, result)
    return result


def _gather_if_on_more_or_fewer(parts: Parts, devices: Sequence[torch.device], function: Any, scope: Scope) -> None:
    """Let an operand be split anew if it comes from a call for which another number of these devices has paid.

    It would else keep the work on its own devices, and have the weights copied there at each call.
    """
    pairs = zip(parts.layout.partition.devices, devices, strict=False)
    if all(own == other for own, other in pairs) and (nbytes := parts.make_whole()):
        scope.note_gather(function, nbytes)


def _newest_of(spread: Sequence[Parts], tensors: Sequence[Any]) -> int | None:
    """The slot of the spread operand that was made last, unless all are split alike."""
    first = spread[0].layout
    for parts in spread:
        if parts.layout.partition is not first.partition or parts.layout.axis != first.axis:
            return max((tensor._parts.made_at, slot) for slot, tensor in enumerate(tensors) if parts_of(tensor))[1]
    return None


def _decide(function: Any, rule: Rule, arguments: Any, scope: Scope, newest: int | None) -> _Decision:
    """Ask the rule, which sees only what is in the key."""
    (args, kwargs), operands = describe(arguments, scope.from_weights)
    kwargs = in_known_words(kwargs, rule)
    if not kwargs.keys() <= rule.positions.keys():
        return _Decision(is_known=False)
    operation = Operation(function, rule, (args, kwargs), operands, scope.splitter, newest)
    written, viewed = _slots_in(operation.written()), _slots_in(operation.get(0)) if rule.is_view else []
    decision = _Decision(written=written, kept=[*written, *viewed])
    is_spread = any(operand.layout for operand in operands)
    if is_spread or rule.is_costly or rule.is_random or (rule.picks_weights and operands[0].is_from_weights):
        try:
            if is_spread and operation.target and written == [0] and not operands[0].layout:
                decision.filling = _sharing_to_fill(function, rule, (args, kwargs), operands)
            plan = with_whole_samples(operation) or rule.apply(operation)
            decision.plan = (
                functools.partial(_prepare_and_run, operation.preparations, plan) if operation.preparations else plan
            )
            decision.partition, decision.knows_graph = operation.partition, type(plan) is OnParts and plan.moves_no_rows
        except NoRule as refusal:
            decision.kept = written if refusal.copies else decision.kept
        except Exception as error:
            decision.fault = _fault_of_rule(error)
    decision.terms, decision.filling = operation.terms, decision.filling or operation.filling
    if not (rule.is_view or rule.is_query):
        rows = [operand for operand in operands if not (operand.is_from_weights or operand.is_cpu)]
        decision.read = sum(operand.shape.numel() * operand.dtype.itemsize for operand in rows)
    decision.is_new = not written and (rule.is_blank or all(operand.is_cpu for operand in operands))
    if not (is_spread or written or decision.plan):
        decision.is_plain = not (rule.is_costly or decision.fault)
        is_from_weights = all(operand.is_from_weights or (operand.is_cpu and not operand.ndim) for operand in operands)
        is_view = rule.is_view and len(operands) == 1
        decision.is_repeatable = (
            bool(operands) and (is_from_weights or is_view) and not (rule.is_random or operation.draws or rule.is_blank)
        )
    return decision


def _sharing_to_fill(function: Any, rule: Rule, arguments: Any, operands: Sequence[Operand]) -> Sharing | None:
    """Find an axis along which the first operand could follow the largest spread one, by asking the rule."""
    target = operands[0]
    lead = max((operand.layout for operand in operands if operand.layout), key=lambda layout: layout.shape.numel())
    if not target.is_dense or lead.partition.is_one_sample:
        return None
    axes = [axis for axis, length in enumerate(target.shape) if length == lead.partition.total]
    likely = lead.axis + target.ndim - len(lead.shape)
    for axis in sorted(axes, key=lambda axis: axis != likely):
        strides = geometry.contiguous_strides(target.shape)
        spread = Operand.spread(0, geometry.layout_of(target.shape, strides, target.dtype, axis, lead.partition))
        supposed = replace(arguments, Operand, lambda operand, new=spread: new if operand is target else operand)  # type: ignore[misc]
        with contextlib.suppress(NoRule):
            rule.apply(Operation(function, rule, supposed, [spread, *operands[1:]], None, None))
            return Sharing(axis, lead.partition)
    return None


def _slots_in(described: Any) -> list[int]:
    return [operand.slot for operand in find(described, Operand)]


def in_known_words(kwargs: dict[str, Any], rule: Rule) -> dict[str, Any]:
    def known(name: str) -> str:
        synonym = _SYNONYMS.get(name, name)
        return synonym if name not in rule.positions and synonym in rule.positions and synonym not in kwargs else name

    return {known(name): value for name, value in kwargs.items() if name != "out" or value is not None}


def _prepare_and_run(preparations: Sequence[Plan], plan: Plan, call: Call) -> Any:
    for prepare in preparations:
        call.tensors.append(prepare(call))
    return plan(call)


def _carry_out(decision: _Decision, call: Call, args: Any, kwargs: Any, spread: Sequence[Parts]) -> Any:
    """Run the plan, or else gather. Then bring the books up to date."""
    outside_graph = (
        () if decision.knows_graph or decision.written else [parts for parts in spread if not parts.is_in_graph]
    )
    partition, fault, kept = decision.partition, decision.fault, decision.kept
    result = _NOT_RUN
    if decision.plan is not None:
        try:
            result = decision.plan(call)
        except NoRule as refusal:
            kept = decision.written if refusal.copies else kept
        except Exception as error:
            if call.has_started:
                raise
            fault = _fault_of_rule(error)
    if result is _NOT_RUN:
        # If the arguments are at fault, this raises one device's error, with the shapes that the user knows.
        result, partition = _run_gathered(call, args, kwargs, kept) if spread else call.function(*args, **kwargs), None
        if fault:
            _logger.debug("The rule for %s failed where torch does not.\n%s", call.function, fault.traceback)
            call.scope.note_fault(call.function, fault.summary)
    if decision.written:
        _note_write([call.tensors[slot] for slot in decision.written], call.scope)
    elif outside_graph and not _needs_gradient(result):
        for parts in outside_graph:
            parts.is_in_graph = False
    if not decision.terms:
        call.scope.note_operator(decision.read, 0, is_half=False)
        return result
    first: Any = result[0] if isinstance(result, tuple) else result
    amount = decision.terms * first.numel()
    call.scope.note_operator(decision.read, amount, is_half=first.dtype.itemsize <= 2)
    if partition:
        call.scope.note_work(amount, partition)
    else:
        call.scope.note_unshared(amount, call.function, call.tensors)
    return result


_NOT_RUN = object()


def _run_gathered(call: Call, args: Sequence[Any], kwargs: dict[str, Any], kept: Sequence[int]) -> Any:
    """Run on device 0. The operands that are ``kept``, being edited or viewed, become whole. The others are copied."""
    for slot in kept:
        make_whole(call.tensors[slot], call.function, call.scope)
    copies: dict[int, Tensor] = {}

    def readable(tensor: Tensor) -> Tensor:
        if id(tensor) not in copies:
            copies[id(tensor)] = call.gathered(_plain_if_whole(tensor))
        return copies[id(tensor)]

    plain_args, plain_kwargs = replace((args, kwargs), Sharded, readable)
    return _as_given(call.function(*plain_args, **plain_kwargs), args)


def _note_write(written: Sequence[Any], scope: Scope) -> None:
    plain = []
    for tensor in written:
        if type(tensor) is not Sharded:
            plain.append(tensor)
        elif (parts := tensor._parts).whole is not None:
            plain.append(parts.whole)
        else:
            if parts.aliases:
                parts.aliases.refuse_hidden_edit()
            if torch.is_grad_enabled() and parts.tensors[0].requires_grad:
                parts.is_in_graph = False  # its history starts anew, and earlier uses lead to the old one
    if plain:
        scope.note_write(plain)
        note_edits(plain)


def _needs_gradient(result: Any) -> bool:
    if type(result) is Sharded:
        return result._parts.requires_grad
    return (
        any(map(_needs_gradient, result))
        if isinstance(result, list | tuple)
        else getattr(result, "requires_grad", False)
    )


def run_unknown(function: Any, args: Sequence[Any], kwargs: dict[str, Any], scope: Scope) -> Any:
    native.check_edit_of_shape(function, args)
    plain_args, plain_kwargs = map_operands(lambda tensor: make_whole(tensor, function, scope), (args, kwargs))
    operands = operands_in((plain_args, plain_kwargs))
    is_counted = scope.splitter and function not in HANDLERS and may_multiply(function, operands)
    try:
        with Tally() if is_counted else contextlib.nullcontext() as tally:
            result = function(*plain_args, **plain_kwargs)
    finally:
        scope.note_unknown(operands)
    if tally and tally.amount:
        scope.note_unshared(tally.amount, function, operands)
    return _as_given(result, (args, kwargs))


def make_whole(tensor: Any, operator: object, scope: Scope) -> Any:
    """Gather the tensor for good, and log that for ``explain``. Any other value is returned as it is."""
    if not is_stand_in(tensor):
        return tensor
    if nbytes := tensor._parts.make_whole():
        scope.note_gather(operator, nbytes)
    return whole_of(tensor)


def _plain_if_whole(tensor: Tensor) -> Tensor:
    if type(tensor) is Sharded and tensor._parts.whole is not None:
        return whole_of(tensor)  # type: ignore[no-any-return]
    return tensor


def _as_given(result: Any, arguments: Any) -> Any:
    """Map results back to the spread tensors that were passed in.

    An operator that returns its operand, as the in-place ones do, must return the object that the caller holds.
    """
    given = filter(is_stand_in, operands_in(arguments))
    return with_originals(result, {id(tensor._parts.whole): tensor for tensor in given})
