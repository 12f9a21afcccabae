"""Which way a plain wrapper's call runs by default. It gives one device's result, unless it is for shards.

:func:`call` decides, in this order:

1. A model or a kind of call that has shown that it is written for shards runs on replicas, as in stock (``signs``).
2. The first call of a kind is exact, and is judged.
3. A later one runs on watched replicas, if the judge had no doubt and this call's sizes allow it.
4. All others are exact, and so is one that the replicas did not repeat.

Note [Judged and watched calls] in ``trace`` says why 3 gives one device's result.
"""

import functools
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from dp_patch import _torch
from dp_patch._choice import kinds, signs, watch
from dp_patch._choice.judge import Judge
from dp_patch._choice.trace import Step, Trace
from dp_patch._choice.watch import TakenBack
from dp_patch._common import options
from dp_patch._common.arguments import Arguments
from dp_patch._common.cache import Cache
from dp_patch._common.call_log import MOST_KINDS
from dp_patch._common.lock import LOCK
from dp_patch._common.placement import Placement, check_devices
from dp_patch._common.warnings import Site, warn_once
from dp_patch._exact.arguments import on_device_0, plain_outputs, to_output_device
from dp_patch._exact.call import call as exact_call
from dp_patch._exact.device_count import DeviceCount
from dp_patch._exact.model import Model
from dp_patch._record import Record, record_of
from dp_patch._replicas.call import call as call_on_replicas
from dp_patch._replicas.state import module_data
from dp_patch._replicas.state.declarations import has_declarations

_EXACT = "exact"
_REPLICAS = "replicas"
_DECLARED = "the model has a declaration"


@dataclass
class _Choices:
    """What is known of one model.

    Attributes:
        by_kind: the judged call that watched replicas repeat. Or else the way: exact, or replicas as in stock.
        words: see :func:`kinds.kind_of`.
        for_shards: why all its calls stay on replicas, if they do.
        tries_left: for how many more calls it waits for a backward, to see what the caller makes of a scalar output.
        revision: of the declarations, when they were last looked at.
    """

    by_kind: Cache = field(default_factory=lambda: Cache(MOST_KINDS))
    words: set[str] = field(default_factory=set)
    for_shards: str | None = None
    tries_left: int = 8
    revision: int = -1


class _WrapperCall:
    """One call of a plain wrapper, with what is known of its model."""

    def __init__(self, source: nn.Module, arguments: Arguments, placement: Placement) -> None:
        self.source = source
        self.model = Model.of(source)
        self.arguments = arguments
        self.placement = placement
        self.record = record_of(source)
        with LOCK:
            data = module_data.own_data(source)
            data.choices = data.choices or _Choices()
        self.choices: _Choices = data.choices
        self.kind, self.rows = kinds.kind_of(self.model, arguments, placement, self.choices.words)


def call(source: nn.Module, arguments: Arguments, placement: Placement) -> Any:
    call = _WrapperCall(source, arguments, placement)
    if reason := _always_for_shards(call):
        _note(call, _REPLICAS, reason)
        if reason is not _DECLARED:
            _say_on_replicas(call, reason)
        return _on_replicas(call)
    choice = call.choices.by_kind.get(call.kind)
    if choice is _REPLICAS:
        return _on_replicas(call)
    chosen = DeviceCount(call.model, arguments, placement)
    is_on_fewer = chosen.count < len(placement.devices)
    if choice is None:
        can_be_judged = call.rows != 1 and not (is_on_fewer and chosen.this_pass.earlier_count)
        call.placement = placement._replace(form=None)
        return _first_call(call) if can_be_judged else _exactly(call, chosen)
    if isinstance(choice, str) or is_on_fewer or _has_lone_row(call) or options.numbers_for_shares():
        return _exactly(call, chosen)
    if call.rows > choice.rows and (choice.depends_on_size or not choice.was_repeated):
        return _judged_again(call)  # a replica shows what the forward does with fewer rows, and not with more
    output = watch.call(source, arguments, placement, choice, call.record.log)
    return _judged_again(call, output) if type(output) is TakenBack else output


def is_for_shards(source: nn.Module, arguments: Arguments, placement: Placement) -> bool:
    """Whether earlier calls or declarations have shown that this call is written for shards."""
    call = _WrapperCall(source, arguments, placement)
    return bool(_always_for_shards(call) or call.choices.by_kind.get(call.kind) is _REPLICAS)


def _always_for_shards(call: _WrapperCall) -> str | None:
    choices = call.choices
    if choices.revision != module_data.revision:
        choices.revision = module_data.revision
        if has_declarations(call.model.modules.values()):
            choices.for_shards = _DECLARED
        elif _torch.is_scripted(type(call.source)):
            choices.for_shards = "it is TorchScript, which cannot be judged"
    return choices.for_shards


def _first_call(call: _WrapperCall) -> Any:
    """It is exact and judged, unless it turns out to be written for shards."""
    if reason := signs.repeated_table(call.arguments, call.placement):
        return _for_shards(call, reason)
    with _arguments_on_device_0(call) as arguments:
        judge = Judge(call.model, arguments, call.rows, call.placement)
        try:
            output = judge.run()
        except Exception as error:
            if not (signs.may_be_for_shards(error) and judge.snapshot.can_restore()):
                raise
            judge.snapshot.restore()
            failure = f"its exact call has raised {type(error).__name__} ({error!s:.80}), and replicas have not"
            return _for_shards(call, failure, error)
        reason = signs.after_first_call(judge, call.model, arguments, output, call.placement)
        if reason and judge.snapshot.can_restore():
            del output
            judge.snapshot.restore()
            return _for_shards(call, reason)
    _take_verdict(call, judge)
    return _returned(call, output)


def _for_shards(call: _WrapperCall, reason: str, exact_error: Exception | None = None) -> Any:
    """Run it on replicas, where its kind then stays. If they fail too, the exact call's error is raised."""
    try:
        output = _on_replicas(call)
    except Exception:
        if exact_error is None:
            raise
        raise exact_error from exact_error.__cause__
    _choose(call, _REPLICAS, f"written for shards: {reason}")
    _say_on_replicas(call, reason)
    return output


def _judged_again(call: _WrapperCall, taken_back: TakenBack | None = None) -> Any:
    """If it raises, the fault was this call's, and nothing is learned."""
    with _arguments_on_device_0(call) as arguments:
        judge = Judge(call.model, arguments, call.rows, call.placement)
        output = judge.run()
    reason = None
    if taken_back:
        reason = f"a call on replicas was taken back: {taken_back.reason}"
        # If the whole batch does not take the replica's step, then the shard has led it there, and no change of path.
        step = taken_back.step
        if step and not judge.doubt and step.without_tensors() not in map(Step.without_tensors, judge.trace.steps):
            judge.difference = "it depends on the number of rows or on the device"
    _take_verdict(call, judge, reason)
    return _returned(call, output)


def _take_verdict(call: _WrapperCall, judge: Judge, doubt: str | None = None) -> None:
    if doubt := doubt or judge.difference or call.kind.doubt or judge.doubt:
        _choose(call, _EXACT, doubt)
    elif options.numbers_for_shares():
        _choose(call, _EXACT, "only exact calls follow `shares`", judge.trace)
    else:
        _choose(call, _REPLICAS, "its first call has shown that they give the same result", judge.trace)
    if judge.difference:
        warn_once(
            Site(type(call.source)),
            f"gives one device's result, which can differ from stock DataParallel's, because {judge.difference}",
            'If it is written for shards, mode="replicas" gives stock\'s. mode="exact" keeps this, and says nothing.',
            topic="differs from stock",
        )


def _has_lone_row(call: _WrapperCall) -> bool:
    """Whether a replica would get one row, which `squeeze` and broadcasting treat otherwise than several."""
    shard = -(-call.rows // len(call.placement.devices))
    return shard < 2 or call.rows % shard == 1


# The two ways


def _on_replicas(call: _WrapperCall) -> Any:
    return call_on_replicas(call.source, None, call.arguments, call.placement)


def _exactly(call: _WrapperCall, chosen: DeviceCount) -> Any:
    placement = call.placement._replace(output_device=None)
    with _arguments_on_device_0(call) as arguments:
        output = exact_call(call.model, call.source, arguments, placement, chosen)
    return _returned(call, output)


def _arguments_on_device_0(call: _WrapperCall) -> Any:
    check_devices(call.model.weights(), call.placement.devices[0])
    return on_device_0(call.arguments, call.placement.devices[0])


def _returned(call: _WrapperCall, output: Any) -> Any:
    output = to_output_device(plain_outputs(output), call.placement)
    choices = call.choices
    if choices.tries_left > 0:
        report = functools.partial(_after_backward, choices, call.record)
        if signs.await_backward(output, len(call.placement.devices), report):
            choices.tries_left -= 1
            call.record.shortcuts.pop(call.placement.form, None)  # which would not look
    return output


def _after_backward(choices: _Choices, record: Record, divides_by_devices: bool) -> None:
    choices.tries_left = 0
    if divides_by_devices:
        record.shortcuts.clear()
        choices.for_shards = "its caller divides the sum of a scalar output by the number of devices"


# Remembering, and telling the user


def _choose(call: _WrapperCall, way: str, reason: str, trace: Trace | None = None) -> None:
    call.choices.by_kind[call.kind] = trace or way
    _note(call, way, reason)


def _note(call: _WrapperCall, way: str, reason: str) -> None:
    call.record.log.ways[call.kind] = kinds.name_of(call.kind, call.arguments), way, reason


def _say_on_replicas(call: _WrapperCall, reason: str) -> None:
    warn_once(
        Site(type(call.source)),
        f"runs on replicas, which each see one shard as in stock, because {reason}",
        'If it is written for shards, mode="replicas" says so. For one device\'s result, use mode="exact".',
        topic="for shards",
    )
