"""Where a rule says that no row meets another, each of torch's samples gives the same in shards as in one piece."""

import dataclasses
import itertools

import pytest
import torch
from sample_kit import splits_of, tensors_in
from test_op_db import OPERATORS, UNDEFINED_VALUES, draws, samples_of
from torch.utils._pytree import tree_map_only

from dp_patch._sharded import table
from dp_patch._sharded.row_axes import Rows

WITH_RULES = [name for name, op in OPERATORS.items() if op.op in table.RULES and not name.startswith(UNDEFINED_VALUES)]
MUST_BE_ROW_BY_ROW = {"add", "cat", "matmul", "softmax", "sum", "transpose", "nn.functional.linear"}


def on_rows(function, arguments, split, rows):
    slots = itertools.count()

    def shard(tensor):
        axis = split.get(next(slots))
        return (tensor if axis is None else tensor[(slice(None),) * axis + (rows,)]).detach().clone()

    args, kwargs = tree_map_only(torch.Tensor, shard, arguments)
    return tensors_in(function(*args, **kwargs))


def check(name):
    """Returns how many splits were compared."""
    function, compared = OPERATORS[name].op, 0
    for arguments in samples_of(OPERATORS[name]):
        for split in () if draws(name, arguments) else splits_of(arguments):
            slot, axis = next(iter(split.items()))
            count = tensors_in(arguments)[slot].shape[axis]
            axes = Rows(count, torch.device("cpu")).axes_after(function, *arguments, split)
            if not axes or count < 3:
                continue
            try:
                whole, *shards = (
                    on_rows(function, arguments, split, rows) for rows in (slice(None), slice(2), slice(2, None))
                )
                joined = [
                    torch.cat(pair, axes[min(i, len(axes) - 1)]) for i, pair in enumerate(zip(*shards, strict=True))
                ]
            except (RuntimeError, ValueError, IndexError):  # the sample names the batch's length, which stops a replica
                continue
            if [own.shape for own in joined] == [own.shape for own in whole]:  # and so does another shape
                torch.testing.assert_close(
                    joined, whole, equal_nan=True, msg=lambda text, split=split: f"{split}: {text}"
                )
                compared += 1
    return compared


@pytest.mark.parametrize("name", WITH_RULES)
def test_what_is_row_by_row_gives_the_same_in_shards(name):
    assert check(name) or name not in MUST_BE_ROW_BY_ROW


def test_a_rule_that_overlooks_an_axis_is_found(monkeypatch):
    trusting = dataclasses.replace(table.RULES[torch.softmax], apply=table.RULES[torch.sin].apply)
    monkeypatch.setitem(table.RULES, torch.softmax, trusting)
    with pytest.raises(AssertionError, match="not close"):
        check("softmax")
