"""What an exact call sets up before its forward, and what it leaves after it."""

import contextlib
from collections.abc import Iterator
from typing import Any

from dp_patch._common.arguments import tensors_among
from dp_patch._common.placement import Placement
from dp_patch._exact import backward, functions
from dp_patch._exact.log import WorkLog
from dp_patch._exact.model import Model
from dp_patch._exact.scope import CallScope
from dp_patch._exact.splitting import Splitter
from dp_patch._exact.weights import Weights
from dp_patch._transport.channel import Channel


@contextlib.contextmanager
def open_call(model: Model, channel: Channel, arguments: Any, placement: Placement) -> Iterator[CallScope]:
    """Nothing is split or sent yet: operators ask the scope for that when they need it."""
    backward.is_needed = True
    if not channel.log.work:  # its first
        functions.rebind_early_names(model.modules.values())
    tensors, devices = tensors_among(arguments), placement.devices
    scope = CallScope(
        Splitter(devices, placement.dim, tensors),
        Weights(model.parameters, model.buffers, devices, channel, placement.no_sync),
        WorkLog(model.source, channel.log, devices),
        moves_host_tensors=any(tensor.is_cpu for tensor in tensors),
    )
    try:
        yield scope
    finally:
        scope.weights.remember()
        scope.log.write()
        model.make_buffers_whole()
