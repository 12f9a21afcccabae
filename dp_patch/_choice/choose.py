"""Which way a plain wrapper's call runs by default. It gives one device's result, unless it is for shards."""

import functools
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from dp_patch import _torch
from dp_patch._choice import kinds, signs, watch
from dp_patch._choice.judge import Judge
from dp_patch._choice.kinds import Kind
from dp_patch._choice.trace import Result, Trace
from dp_patch._common import options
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

_MOST_KINDS = 64
_DECLARED = "the model has a declaration"


@dataclass
class _Choice:
    """How the calls of one kind run. They are exact unless they have a ``trace`` or are ``for_shards``.

    Attributes:
        trace: the judged call, which watched replicas repeat.
    """

    trace: Trace | None = None
    for_shards: bool = False


@dataclass
class _Choices:
    """What is known of one model.

    Attributes:
        for_shards: why all its calls stay on replicas, if they do.
        tries_left: for how many more calls it waits for a backward, to see what the caller makes of a scalar output.
        revision: of the declarations, when they were last looked at.
    """

    by_kind: dict[Kind, _Choice] = field(default_factory=dict)
    words: set[str] = field(default_factory=set)
    for_shards: str | None = None
    tries_left: int = 8
    revision: int = -1


@dataclass
class _Call:
    model: Model
    args: Any
    kwargs: Any
    placement: Placement
    record: Record
    choices: _Choices
    kind: Kind
    rows: int


def call(source: nn.Module, args: Any, kwargs: Any, placement: Placement) -> Any:
    call = _call_of(source, args, kwargs, placement)
    if reason := _always_for_shards(call):
        _note(call, "replicas", reason)
        if reason is not _DECLARED:
            _say_on_replicas(source, reason)
        return _on_replicas(call)
    choice = call.choices.by_kind.get(call.kind)
    if choice is not None and choice.for_shards:
        return _on_replicas(call)
    chosen = DeviceCount(call.model, args, kwargs, placement)
    is_on_fewer = chosen.count < len(placement.devices)
    if choice is None:
        can_be_judged = call.rows != 1 and not (is_on_fewer and chosen.this_pass.earlier_count)
        call.placement = placement._replace(form=None)
        return _first_call(call) if can_be_judged else _exactly(call, chosen)
    if choice.trace is None or is_on_fewer or _has_lone_row(call) or options.numbers_for_shares():
        return _exactly(call, chosen)
    if call.rows > choice.trace.rows and (choice.trace.depends_on_size or not choice.trace.was_repeated):
        return _judged_again(call)  # a replica shows what the forward does with fewer rows, and not with more
    try:
        return watch.call(source, args, kwargs, placement, choice.trace, call.record)
    except watch.TakenBack as stop:
        reason, step = str(stop), stop.step
    return _after_taking_back(call, reason, step)


def is_for_shards(source: nn.Module, args: Any, kwargs: Any, placement: Placement) -> bool:
    """Whether earlier calls or declarations have shown that this call is written for shards."""
    call = _call_of(source, args, kwargs, placement)
    return bool(_always_for_shards(call) or call.choices.by_kind.get(call.kind, _Choice()).for_shards)


def _call_of(source: nn.Module, args: Any, kwargs: Any, placement: Placement) -> _Call:
    model, record = Model.of(source), record_of(source)
    with LOCK:
        holder = module_data.holder_of(source)
        choices = holder.choices = holder.choices or _Choices()
    kind, rows = kinds.kind_of(model, args, kwargs, placement, choices.words)
    return _Call(model, args, kwargs, placement, record, choices, kind, rows)


def _always_for_shards(call: _Call) -> str | None:
    choices, model = call.choices, call.model
    if choices.revision != module_data.revision:
        choices.revision = module_data.revision
        if has_declarations(model.modules.values()):
            choices.for_shards = _DECLARED
        elif _torch.is_scripted(type(model.source)):
            choices.for_shards = "it is TorchScript, which cannot be judged"
    return choices.for_shards


def _first_call(call: _Call) -> Any:
    """It is exact and judged, unless it turns out to be written for shards."""
    if reason := signs.repeated_table(call.args, call.kwargs, call.placement):
        return _for_shards(call, reason)
    with _arguments_on_device_0(call) as (args, kwargs):
        judge = Judge(call.model, args, kwargs, call.rows, call.placement)
        try:
            output = judge.run()
        except Exception as error:
            if not (signs.may_be_for_shards(error) and judge.snapshot.can_restore()):
                raise
            judge.snapshot.restore()
            return _after_failure(call, error)
        reason = signs.after_first_call(judge, call.model, (args, kwargs), output, call.placement)
        if reason and judge.snapshot.can_restore():
            del output
            judge.snapshot.restore()
            return _for_shards(call, reason)
    _take_verdict(call, judge)
    return _returned(call, output)


def _after_failure(call: _Call, error: Exception) -> Any:
    try:
        output = _on_replicas(call)
    except Exception:
        raise error from error.__cause__
    _stay_for_shards(call, f"its exact call has raised {type(error).__name__} ({error!s:.80}), and replicas have not")
    return output


def _for_shards(call: _Call, reason: str) -> Any:
    output = _on_replicas(call)
    _stay_for_shards(call, reason)
    return output


def _judged_again(call: _Call) -> Any:
    judge, output = _judged(call)
    _take_verdict(call, judge)
    return _returned(call, output)


def _after_taking_back(call: _Call, reason: str, step: Any) -> Any:
    """The kind stays exact. If the exact call raises too, the fault was this call's, and nothing is learned."""
    judge, output = _judged(call)
    _choose(call, _Choice(), "exact", f"a call on replicas was taken back: {reason}")
    if judge.difference:
        _say_differs(call, judge.difference)
    elif step and not judge.doubt and not any(_is_like(step, taken) for taken in judge.trace.steps):
        _say_differs(call, "it depends on the number of rows or on the device")
    return _returned(call, output)


def _is_like(step: Any, other: Any) -> bool:
    """Whether two steps have the same operator and the same constants."""
    constants = [[item for item in own[1] if type(item) is not Result] for own in (step, other)]
    return bool(step[0] == other[0] and constants[0] == constants[1])


def _judged(call: _Call) -> tuple[Judge, Any]:
    with _arguments_on_device_0(call) as (args, kwargs):
        judge = Judge(call.model, args, kwargs, call.rows, call.placement)
        return judge, judge.run()


def _take_verdict(call: _Call, judge: Judge) -> None:
    if call.kind.watchers:
        _choose(call, _Choice(), "exact", judge.difference or "a hook or a mode of the program's watches it")
    elif judge.doubt:
        _choose(call, _Choice(), "exact", judge.difference or judge.doubt)
    elif call.kind.has_bulky_argument:
        _choose(call, _Choice(), "exact", "replicas would each copy a large Python argument")
    elif options.numbers_for_shares():
        _choose(call, _Choice(judge.trace), "exact", "only exact calls follow `shares`")
    else:
        _choose(call, _Choice(judge.trace), "replicas", "its first call has shown that they give the same result")
    if judge.difference:
        _say_differs(call, judge.difference)


def _has_lone_row(call: _Call) -> bool:
    """Whether a replica would get one row, which `squeeze` and broadcasting treat otherwise than several."""
    shard = -(-call.rows // len(call.placement.devices))
    return shard < 2 or call.rows % shard == 1


# The two ways


def _on_replicas(call: _Call) -> Any:
    return call_on_replicas(call.model.source, None, call.args, call.kwargs, call.placement)


def _exactly(call: _Call, chosen: DeviceCount) -> Any:
    placement = call.placement._replace(output_device=None)
    with _arguments_on_device_0(call) as (args, kwargs):
        output = exact_call(call.model, call.model.source, args, kwargs, placement, chosen)
    return _returned(call, output)


def _arguments_on_device_0(call: _Call) -> Any:
    check_devices(call.model.weights(), call.placement.devices[0])
    return on_device_0(call.args, call.kwargs, call.placement.devices[0])


def _returned(call: _Call, output: Any) -> Any:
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


def _choose(call: _Call, choice: _Choice, way: str, reason: str) -> None:
    by_kind = call.choices.by_kind
    with LOCK:
        by_kind[call.kind] = choice
        if len(by_kind) > _MOST_KINDS:
            del by_kind[next(iter(by_kind))]
    _note(call, way, reason)


def _note(call: _Call, way: str, reason: str) -> None:
    ways = call.record.log.ways
    if len(ways) < _MOST_KINDS or call.kind in ways:
        ways[call.kind] = kinds.name_of(call.kind, call.args, call.kwargs), way, reason


def _stay_for_shards(call: _Call, reason: str) -> None:
    _choose(call, _Choice(for_shards=True), "replicas", f"written for shards: {reason}")
    _say_on_replicas(call.model.source, reason)


def _say_on_replicas(source: nn.Module, reason: str) -> None:
    warn_once(
        Site(type(source), "", "forward"),
        f"runs on replicas, which each see one shard as in stock, because {reason}",
        'If it is written for shards, mode="replicas" says so. For one device\'s result, use mode="exact".',
        topic="for shards",
    )


def _say_differs(call: _Call, reason: str) -> None:
    warn_once(
        Site(type(call.model.source), "", "forward"),
        f"gives one device's result, which can differ from stock DataParallel's, because {reason}",
        'If it is written for shards, mode="replicas" gives stock\'s. mode="exact" keeps this, and says nothing.',
        topic="differs from stock",
    )
