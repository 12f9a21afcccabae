"""What one exact call tells the next about the weights that it will need."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dp_patch._transport import packing
from dp_patch._transport.fingerprint import can_fingerprint

# For each weight that a call needed, by its id and in that order: the lower precision that would have done.
Needs = dict[int, torch.dtype | None]
# How a call began: with the weight of this id, under autocast to this dtype.
Entry = tuple[int, torch.dtype | None]


class Schedule(NamedTuple):
    """The buckets in which a call expects to send its weights, as ids. A wrong one costs bytes and time, and no more.

    Attributes:
        casts: the lower precision in which each weight is to travel, if any.
        size: the bytes of all the weights.
    """

    buckets: Sequence[Sequence[int]]
    bucket_of: Mapping[int, Sequence[int]]
    casts: Needs
    size: int


def schedule_for(needs: Needs, weights: Mapping[int, Tensor], staying: set[int]) -> Schedule:
    """From the needs of the last call that began alike. ``staying`` are the ids of weights that will be kept."""
    sources = {key: weights[key] for key in needs if key in weights and can_fingerprint(weights[key])}
    casts: Needs = {}
    kinds = []
    sizes = []
    for key, source in sources.items():
        cast = casts[key] = needs[key] if source.dtype is torch.float32 else None
        kinds.append((source.dtype, source.requires_grad, cast, key in staying))
        sizes.append(source.numel() * (cast or source.dtype).itemsize)
    keys = list(sources)
    buckets = [[keys[place] for place in places] for places in packing.buckets_of(tuple(kinds), tuple(sizes))]
    bucket_of = {key: bucket for bucket in buckets for key in bucket}
    return Schedule(buckets, bucket_of, casts, sum(source.nbytes for source in sources.values()))
