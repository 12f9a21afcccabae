"""Running an operator that may have spread operands: by its rule's plan, or else on whole tensors.

There are three levels of knowledge, and each is exact. A plan runs on the parts. An operator whose rule does not
apply reads gathered copies. An unknown one might edit or keep whatever it gets, so its operands become whole for good.

The usual way is short. ``key_of`` describes the arguments, and the key finds a :class:`_Decision`, for which the rule
was asked once. ``_carry_out`` calls its plan, mostly a ``plans.OnParts``, whose ``Assemble`` makes the spread result.
"""

import contextlib
import contextvars
import functools
import logging
import operator
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from dp_patch import _torch
from dp_patch._common.cache import Cache
from dp_patch._sharded import geometry, native, subclasses
from dp_patch._sharded.operands import (
    Keywords,
    Operand,
    can_keep,
    describe,
    find,
    key_of,
    map_operands,
    replace,
    with_originals,
)
from dp_patch._sharded.operation import Operation, Rule
from dp_patch._sharded.partition import Partition, Tensors
from dp_patch._sharded.parts import IN_GRAPH, Parts, note_edits
from dp_patch._sharded.plans import NoRule, OnParts, OperatorCall, Plan, Sharing
from dp_patch._sharded.scope import OUTSIDE, Scope
from dp_patch._sharded.table import HANDLERS, RULES, with_whole_samples
from dp_patch._sharded.tensor import Cover, Sharded, has_stand_in, is_stand_in, parts_of, whole_of
from dp_patch._sharded.work import Tally, may_multiply
from dp_patch._transport.faults import is_fault_of_machine

_ORDINARY = frozenset({Sharded, Tensor, nn.Parameter})
_NOT_RUN = object()
_TRANSFORM = (
    "runs under a torch.func transform or with forward-mode derivatives, which an exact call leaves on one device",
    "The result is right. What is computed outside the transform is still shared out.",
)


# An error of a rule or of its plan: its first line and its traceback. As text, they keep no frame alive.
_Fault = tuple[str, str]


@dataclass(slots=True)
class _Decision:
    """What is kept for all calls with one key.

    Attributes:
        plan: None if the operator gets whole tensors.
        is_plain: nothing is spread or would be, and nothing is edited.
        is_repeatable: each device could run it on its copies of the operands, instead of being sent the result.
        is_new: the result may be a buffer that the program is going to fill.
        filling: it writes a spread operand into its first, which is plain. It could run on parts if that were split so.
        knows_graph: the plan itself leaves its operands in the right :class:`State`.
        written, kept: the slots of the operands that it edits, and of those that it edits or views.
        read: the bytes of the operands that do not come from weights alone. A view reads none.
        terms, partition: as on :class:`Operation`.
        fault: what the rule has raised, if that was not :class:`NoRule`.
    """

    plan: Plan | None = None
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


_UNKNOWN = _Decision()  # for a call with a keyword that its rule does not know
_decisions = Cache(4096)  # by their keys. A model needs some hundred for each shape of batch.

# True in a call on device 0 alone. A spread argument or cache would else spread all that is computed from it.
gathers_operands = contextvars.ContextVar("gathers_operands", default=False)


def run_operator(function: Any, types: Any, args: Sequence[Any], kwargs: Keywords, scope: Scope = OUTSIDE) -> Any:
    """Run one operator. Each of a forward's comes here, so the usual ways through take as few frames as they can."""
    rule = RULES.get(function)
    is_ordinary = _ORDINARY.issuperset(types)
    if rule and rule.is_query and is_ordinary and args and type(args[0]) is not Sharded:
        return function(*args, **kwargs)

    # First the calls that no rule can serve.
    call = OperatorCall(function, args, kwargs, scope)
    if _torch.APPLY_IS_NATIVE and _torch.is_in_unseen_function():
        native.guard_gradients(call.operands(), native.UNSEEN_FUNCTION)
        return run_unknown(call)
    if _torch.is_recording():  # a graph must hold the user's operators, and not ours on the parts
        native.show_to_recorders(call.operands())
        if function not in HANDLERS:
            return run_unknown(call)
    if not is_ordinary and any(_torch.overrides_torch_function(kind) for kind in types if kind is not Sharded):
        return subclasses.run_for_subclasses(call, types)
    if rule is None:
        handler = HANDLERS.get(function)
        return handler(call, *args, **kwargs) if handler else run_unknown(call)
    # Not under a checkpoint, whose recomputation comes after the call and has to save the same tensors.
    if scope is OUTSIDE and gathers_operands.get() and not (rule.is_query or _torch.has_saved_tensor_hooks()):
        return run_unknown(call)

    # Then describe the arguments. An operand that has become whole is replaced, and all starts again.
    tensors = call.tensors
    spread: list[Parts] = []
    try:
        positional = key_of(args, tensors, spread, scope.from_weights)
        named = (*kwargs, key_of(kwargs.values(), tensors, spread, scope.from_weights)) if kwargs else None
    except RuntimeError:  # also from a nested tensor, which has no shape
        return run_unknown(call)
    splitter = scope.splitter
    for parts in spread:
        if splitter and parts.whole is None and parts.layout.partition.devices != splitter.devices:
            # It may come from a call for which another number of these devices has paid. Then it is split anew, or it
            # would keep the work on its own devices, and have the weights copied there at each call.
            has_same_first = all(map(operator.eq, parts.partition.devices, splitter.devices))
            if has_same_first and not rule.is_query:
                scope.log.add_gather(function, parts.make_whole())
        if parts.whole is not None:
            plain_args, plain_kwargs = replace(call.arguments, Sharded, _plain_if_whole)
            return _as_given(run_operator(function, types, plain_args, plain_kwargs, scope), tensors)

    # The rule is asked only about a description that is new.
    newest = _newest_of(spread, tensors) if len(spread) > 1 else None
    key = rule, positional, named, splitter, newest
    decision = _decisions.get(key)
    if decision is None:
        with _torch.outside_selective_checkpoints():
            decision = _decide(call, rule, newest)
        if can_keep(key):
            _decisions[key] = decision
        else:
            decision.is_repeatable = False  # such an argument may have changed by then

    if decision.is_plain:
        result = function(*args, **kwargs)
    elif decision is _UNKNOWN:
        return run_unknown(call)
    elif _torch.is_transforming():
        scope.log.add_obstacle("transform", *_TRANSFORM)
        return run_unknown(call)
    elif decision.filling and scope.spread_if_new(tensors[0], *decision.filling):
        return run_operator(function, (Cover,), args, kwargs, scope)  # which is the first operand's class now
    else:
        result = _carry_out(decision, call, spread)

    # A plain result may be worth repeating on the other devices, or be a buffer that is going to be filled.
    if decision.is_repeatable:
        scope.note_repeatable(function, call.arguments, tensors, result)
    if decision.is_new:
        scope.new_tensors.note(result)
    elif decision.is_plain and tensors and not rule.is_view:
        scope.new_tensors.note(result, made_from=tensors)
    return result


def _newest_of(spread: Sequence[Parts], tensors: Sequence[Any]) -> int | None:
    """The slot of the spread operand that was made last, unless all are split alike."""
    first = spread[0].layout
    for parts in spread:
        if parts.layout.partition is not first.partition or parts.layout.axis != first.axis:
            return max((tensor._parts.made_at, slot) for slot, tensor in enumerate(tensors) if parts_of(tensor))[1]
    return None


def _decide(call: OperatorCall, rule: Rule, newest: int | None) -> _Decision:
    """Ask the rule, which sees only what is in the key."""
    (args, kwargs), operands = describe(call.arguments, call.scope.from_weights)
    operation = Operation(call.function, rule, args, kwargs, operands, call.scope.splitter, newest)
    if not operation.is_known:
        return _UNKNOWN
    written = _slots_in(operation.written())
    viewed = _slots_in(operation.get(0)) if rule.is_view else []
    decision = _Decision(written=written, kept=written + viewed)

    # With nothing spread, only the rules that may start to split are asked.
    is_spread = any(operand.layout for operand in operands)
    if is_spread or rule.is_costly or rule.is_random or (rule.picks_weights and operands[0].is_from_weights):
        try:
            if is_spread and operation.target and written == [0] and not operands[0].layout:
                decision.filling = _sharing_to_fill(operation)
            plan = with_whole_samples(operation) or rule.apply(operation)
            decision.knows_graph = type(plan) is OnParts and plan.moves_no_rows
            if operation.preparations:
                plan = functools.partial(_prepare_and_run, operation.preparations, plan)
            decision.plan = plan
            decision.partition = operation.partition
        except NoRule as refusal:
            if refusal.copies:
                decision.kept = written
        except Exception as error:
            decision.fault = _fault_of_rule(error)
    decision.terms = operation.terms
    decision.filling = decision.filling or operation.filling

    if not (rule.is_view or rule.is_query):
        rows = [operand for operand in operands if not (operand.is_from_weights or operand.is_cpu)]
        decision.read = sum(operand.shape.numel() * operand.dtype.itemsize for operand in rows)
    decision.is_new = not written and (rule.is_blank or all(operand.is_cpu for operand in operands))
    if not (is_spread or written or decision.plan):
        decision.is_plain = not (rule.is_costly or decision.fault)
        if operands and not (rule.is_random or operation.draws or rule.is_blank):
            # A CPU tensor without axes serves as a number.
            is_from_weights = all(own.is_from_weights or (own.is_cpu and not own.ndim) for own in operands)
            decision.is_repeatable = is_from_weights or (rule.is_view and len(operands) == 1)
    return decision


def _sharing_to_fill(operation: Operation) -> Sharing | None:
    """Find an axis along which the first operand could follow the largest spread one, by asking the rule."""
    target, *others = operation.operands
    lead = max((operand.layout for operand in others if operand.layout), key=lambda layout: layout.shape.numel())
    if not target.is_dense or lead.partition.is_one_sample:
        return None
    strides = geometry.contiguous_strides(target.shape)
    axes = [axis for axis, length in enumerate(target.shape) if length == lead.partition.total]
    likely = lead.axis + target.ndim - len(lead.shape)  # as in broadcasting
    for axis in sorted(axes, key=lambda axis: axis != likely):
        spread = Operand.spread(0, geometry.layout_of(target.shape, strides, target.dtype, axis, lead.partition))
        operands = [spread, *others]
        args, kwargs = replace((operation.args, operation.kwargs), Operand, lambda old: operands[old.slot])  # noqa: B023
        with contextlib.suppress(NoRule):
            operation.rule.apply(Operation(operation.function, operation.rule, args, kwargs, operands))
            return Sharing(axis, lead.partition)
    return None


def _slots_in(described: Any) -> list[int]:
    return [operand.slot for operand in find(described, Operand)]


def _prepare_and_run(preparations: Sequence[Plan], plan: Plan, call: OperatorCall) -> Any:
    for prepare in preparations:
        call.tensors.append(prepare(call))
    return plan(call)


def _fault_of_rule(error: Exception) -> _Fault:
    """Raise the error that is being handled, unless whole tensors on device 0 are a fair way around it."""
    if is_fault_of_machine(error) or _torch.ends_recomputation(error):
        raise
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line:.300}", traceback.format_exc()


def _carry_out(decision: _Decision, call: OperatorCall, spread: Sequence[Parts]) -> Any:
    """Run the plan, or else gather. Then bring the books up to date."""
    # Other plans take each use of these for one that a gradient comes back through. The result shows whether it is.
    outside_graph = None if decision.knows_graph else [parts for parts in spread if parts.state < IN_GRAPH]
    partition = decision.partition
    fault = decision.fault
    kept = decision.kept
    result: Any = _NOT_RUN
    if decision.plan is not None:
        try:
            result = decision.plan(call)
        except NoRule as refusal:
            if refusal.copies:
                kept = decision.written
        except Exception as error:
            if call.has_started:
                raise
            fault = _fault_of_rule(error)
    if result is _NOT_RUN:
        partition = None
        # If the arguments are at fault, this raises one device's error, with the shapes that the user knows.
        result = _run_gathered(call, kept) if spread else call.function(*call.args, **call.kwargs)
        if fault:
            words, frames = fault
            logging.getLogger("dp_patch").debug(f"The rule for {call.function} failed where torch does not.\n{frames}")
            call.scope.log.add_fault(call.function, words)

    if decision.written:
        _note_writes([call.tensors[slot] for slot in decision.written], call.scope)
    elif outside_graph and not _needs_gradient(result):
        for parts in outside_graph:
            parts.leave_graph()

    amount = 0
    is_half = False
    if decision.terms:
        first = result[0] if isinstance(result, tuple) else result
        amount = decision.terms * first.numel()
        is_half = first.dtype.itemsize <= 2
        if not partition:
            call.scope.log.add_unshared(amount, call.function, call.tensors)
    call.scope.log.add_operator(decision.read, amount, is_half, partition)
    return result


def _run_gathered(call: OperatorCall, kept: Sequence[int]) -> Any:
    """Run on device 0. The operands that are ``kept``, being edited or viewed, become whole. The others are copied."""
    for slot in kept:
        call.make_whole(call.tensors[slot])
    distinct = {id(tensor): tensor for tensor in find(call.arguments, Sharded)}
    copies = {key: call.gathered(_plain_if_whole(tensor)) for key, tensor in distinct.items()}
    args, kwargs = replace(call.arguments, Sharded, lambda tensor: copies[id(tensor)])
    return _as_given(call.function(*args, **kwargs), call.tensors)


def _note_writes(written: Tensors, scope: Scope) -> None:
    """Tell whoever has copies of the edited operands. See Note [Hidden edits] in ``movement``."""
    for parts in filter(None, map(parts_of, written)):
        if parts.aliases:
            parts.aliases.refuse_hidden_edit()
        if torch.is_grad_enabled() and parts.tensors[0].requires_grad:
            parts.leave_graph()  # its history starts anew, and earlier uses lead to the old one
    if plain := [whole_of(tensor) for tensor in written if not parts_of(tensor)]:
        scope.note_write(plain)
        note_edits(plain)


def _needs_gradient(result: Any) -> bool:
    if type(result) is Sharded:
        return result._parts.requires_grad
    if isinstance(result, list | tuple):
        return any(map(_needs_gradient, result))
    return getattr(result, "requires_grad", False)


def run_unknown(call: OperatorCall) -> Any:
    """Run an operator of which we know nothing. It may edit or keep what it gets, so that becomes whole for good."""
    native.check_edit_of_shape(call.function, call.args)
    args, kwargs = call.arguments
    given = operands = call.operands()
    if has_stand_in(given):
        args, kwargs = map_operands(call.make_whole, call.arguments)
        operands = find((args, kwargs), Tensor)
    is_counted = call.scope.splitter and call.function not in HANDLERS and may_multiply(call.function, operands)
    try:
        with Tally() if is_counted else contextlib.nullcontext() as tally:
            result = call.function(*args, **kwargs)
    finally:
        call.scope.note_write(operands, by_unknown_code=True)
    if tally:
        call.scope.log.add_unshared(tally.amount, call.function, operands)
    return _as_given(result, given)


def make_whole(tensor: Any, cause: object, scope: Scope) -> Any:
    """Gather the tensor for good, and log that for ``explain``. Any other value is returned as it is."""
    if is_stand_in(tensor):
        scope.log.add_gather(cause, tensor._parts.make_whole())
    return whole_of(tensor)


def _plain_if_whole(tensor: Tensor) -> Tensor:
    return tensor if parts_of(tensor) else whole_of(tensor)


def _as_given(result: Any, operands: Tensors) -> Any:
    """An operator that returns its operand, as the in-place ones do, must return the object that the caller holds."""
    return with_originals(result, {id(tensor._parts.whole): tensor for tensor in operands if is_stand_in(tensor)})
