"""One exact call, which :func:`call` at the end of this file shows from top to bottom.

While the forward runs, ``scope.ExactMode`` hands each operator to ``_sharded.dispatch.run_operator``. Backward needs no
code here: the graph leads to plain parts, and ``weights`` has linked their copies of the weights to the model's.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from dp_patch import _torch
from dp_patch._common.arguments import Arguments, map_arguments
from dp_patch._common.placement import Placement
from dp_patch._common.warnings import Site, add_note, warn_once
from dp_patch._exact import checkpoints, entries, functions, shortcut
from dp_patch._exact.arguments import MovingHostTensors, may_hold_host_tensors, to_output_device
from dp_patch._exact.device_count import DeviceCount
from dp_patch._exact.model import Model
from dp_patch._exact.scope import CallScope, first_exact_call
from dp_patch._exact.weights import close_window
from dp_patch._record import record_of
from dp_patch._sharded.operands import Function
from dp_patch._sharded.tensor import NO_MEMORY, whole_of

_OFFER_OF_REPLICAS = (
    "Or, for a wrapper's forward whose arguments and outputs are all one batch, "
    'and in which no row depends on another, use mode="replicas".'
)


@contextlib.contextmanager
def open_call(model: Model, arguments: Arguments, placement: Placement) -> Iterator[CallScope]:
    """Make the call's scope. Nothing is split or sent yet: operators ask the scope for that when they need it."""
    record = record_of(model.source)
    first_exact_call.hold()  # which puts in the patches that only exact calls need
    if not record.log.exact_calls:
        functions.rebind_early_names(model.modules.values())
    checkpoints.join_open_checkpoints(placement.devices)
    record.note_call(set(model.modules), placement.devices, is_exact=True)
    scope = CallScope(model, record, arguments, placement)
    try:
        yield scope
    except RuntimeError as error:
        record.channel.explain_failure(error)
        raise
    finally:
        scope.weights.finish()
        scope.log.write()
        model.make_buffers_whole()


def run_once(function: Function, arguments: Arguments, scope: CallScope, model: Model) -> Any:
    """Call the user's function with the scope active, and warn of what has kept its work from being shared out."""
    obstacle = _obstacle_in(model)
    # As under a reentrant checkpoint, whose outputs get their graph in C++, and so have to be plain.
    is_in_function = _torch.is_in_unseen_function()
    try:
        with scope.active(), _torch.seen_function() if is_in_function else contextlib.nullcontext():
            if obstacle:
                scope.log.add_obstacle("obstacle", *obstacle)
                output = entries.run_whole("the call", function, arguments, code=model.source)
            else:
                output = arguments.pass_to(function)
    except RuntimeError as error:
        if any(refusal in str(error) for refusal in _torch.REFUSALS):
            add_note(error, NO_MEMORY)
        raise
    if is_in_function:
        output = map_arguments(whole_of, output, in_objects=True)

    scope.log.check_balance(scope.weights.needed, (arguments, output))
    for topic, (problem, remedy) in scope.obstacles.items():
        warn_once(Site(type(model.source)), problem, f"{remedy} {_OFFER_OF_REPLICAS}", topic=topic)
    return output


def _obstacle_in(model: Model) -> tuple[str, str] | None:
    """Why the whole call has to run on device 0, and what to do about it."""
    if _torch.is_tracing():
        return "is being traced, so this exact call runs on one device", "Trace the wrapped module itself."
    if _torch.is_scripted(type(model.source)):
        return (
            "is TorchScript, which an exact call runs on one device",
            "Wrap the module that it was made from.",
        )
    if any(map(_torch.has_old_backward_hook, model.modules.values())):
        return (
            "runs on one device in an exact call, because a module has a hook from register_backward_hook()",
            "Use register_full_backward_hook() instead.",
        )
    return None


def run_alone(model: Model, function: Function, arguments: Arguments, placement: Placement, chosen: DeviceCount) -> Any:
    """On device 0. Nothing watches its operators, unless a CPU tensor may have to be moved for one."""
    record = record_of(model.source)
    device_0 = placement.devices[0]
    record.note_call(set(model.modules), placement.devices, is_exact=True)
    record.log.work[0, str(device_0)] += chosen.expected_work()
    with record.lock:
        record.channel.free_copies()
        if torch.is_grad_enabled():
            record.channel.follow_resized(model.parameters.values())
    if chosen.this_pass.earlier_count is None:
        shortcut.allow(record, placement.form, chosen.expected_work())
    with MovingHostTensors() if may_hold_host_tensors(arguments) else contextlib.nullcontext():
        return shortcut.run_on(device_0, function, arguments)


def call(
    model: Model,
    function: Function,
    arguments: Arguments,
    placement: Placement,
    chosen: DeviceCount | None = None,
) -> Any:
    """Call the function once, with the model's work shared out among as many devices as pay."""
    chosen = chosen or DeviceCount(model, arguments, placement)
    try:
        if chosen.count == 1:
            output = run_alone(model, function, arguments, placement, chosen)
        else:
            with open_call(model, arguments, placement.on_first(chosen.count)) as scope:
                output = run_once(function, arguments, scope, model)
                close_window(scope.weights, output)
                chosen.learn_from(scope)
    finally:
        chosen.this_pass.finish(chosen.count)
    return to_output_device(output, placement)
