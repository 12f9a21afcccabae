"""The note on a replica's shape or device error: its usual causes, and the way to avoid them all."""

import re

from dp_patch import _torch
from dp_patch._common.warnings import add_note, exact_remedy

_DEVICE_MISMATCH = re.compile(
    r"same device|different device|on device|on the CPU or on the same|should be the same", re.I
)
_SHAPE_MISMATCH = re.compile(r"size|shape|dimension|broadcast|out of bounds|index out of range in", re.I)

_ABOUT_DEVICES = """dp_patch: each replica runs on a device of its own, which may be the cause. {remedy}
  If a list or dict of the model holds tensors, give each replica its own: dp_patch.declare(net, name="local")
  If it holds layers, they are not replicated. Keep them in an nn.ModuleList or nn.ModuleDict.
  If an attribute refers to the model but must stay on device 0: dp_patch.declare(net, name="stock")"""
_ABOUT_SHAPES = """dp_patch: each replica gets only a shard of each tensor argument, which may be the cause. {remedy}
  If an attribute has a row for each sample, split it along that axis: dp_patch.declare(net, name=dp_patch.Split(dim))
  If the forward keeps such a value from call to call, reset it when the batch size changes."""


def annotate(error: BaseException) -> None:
    """Add the note to ``error``, which came from one of several replicas."""
    if not isinstance(error, RuntimeError | ValueError | IndexError | AssertionError) or _torch.is_out_of_memory(error):
        return
    # The message that stock builds has the whole traceback in it. Its source lines must not count.
    message = re.split(rf"\n(?:\S+\.)?{type(error).__name__}: ", str(error))[-1]
    if _DEVICE_MISMATCH.search(message):
        add_note(error, _ABOUT_DEVICES.format(remedy=exact_remedy()))
    elif _SHAPE_MISMATCH.search(message):
        add_note(error, _ABOUT_SHAPES.format(remedy=exact_remedy()))
