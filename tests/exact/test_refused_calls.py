"""A call that one device refuses is refused on spread tensors too, and leaves them as it does there.

With one row on each device, a part has shapes that torch would accept where it refuses the whole's.
"""

import pytest
import torch
import torch.nn.functional as F
from exact_kit import Runs, spread
from torch import nn

pytestmark = pytest.mark.devices(3)


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype).cuda()


def numbers(*values, dtype=torch.int64):
    return torch.tensor(values, dtype=dtype).cuda()


REFUSED = {
    "a mask of one row": lambda x: x[ones(1, dtype=torch.bool)],
    "a mask that would have to broadcast": lambda x: x[ones(1, 4, dtype=torch.bool)],
    "a mask that is longer than the tensor": lambda x: ones(1, 2)[x[:, 0] > 0],
    "writing through a mask of one row": lambda x: x.__setitem__(ones(1, dtype=torch.bool), 7),
    "selecting by bytes": lambda x: x.masked_select(ones(4, dtype=torch.uint8)),
    "one row that is not there": lambda x: x[numbers(99)],
    "writing to a row that is not there": lambda x: x.__setitem__(numbers(0, 99), 7),
    "a negative number in index_select": lambda x: x.index_select(0, numbers(-1, 1)),
    "floats as row numbers": lambda x: x.index_add_(0, numbers(0, 2, dtype=torch.float32), ones(2, 4)),
    "adding rows that are too wide": lambda x: x.index_add_(0, numbers(0, 2), ones(2, 5)),
    "stacking with one row": lambda x: torch.stack([x, ones(1, 4)]),
    "joining beside one row": lambda x: torch.cat([x, ones(1, 4)], 1),
    "a bilinear form with one row": lambda x: F.bilinear(x, ones(1, 4), ones(2, 4, 4)),
    "a batch of one matrix": lambda x: torch.baddbmm(ones(1), x[:, None], ones(1, 4, 2)),
    "a state for one sample": lambda x: torch.gru_cell(x, ones(1, 2), ones(6, 4), ones(6, 2)),
    "a class for one sample": lambda x: F.multi_margin_loss(x, numbers(1)),
    "a grid for one sample": lambda x: F.grid_sample(x.view(-1, 1, 2, 2), ones(1, 2, 2, 2), align_corners=False),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refused_as_on_one_device(name, exact):
    plain = torch.arange(12.0).view(3, 4).cuda()
    rows = spread(plain, 0, exact)
    with pytest.raises((RuntimeError, IndexError, ValueError)) as expected:
        REFUSED[name](plain)
    with pytest.raises(expected.type):
        nn.DataParallel(Runs(), exact)(REFUSED[name], rows)
    assert torch.equal(rows, plain)


def test_masked_select_refuses_a_mask_on_the_host_though_an_index_may_be_there(exact):
    rows = spread(ones(3, 4), 0, exact)
    with pytest.raises(RuntimeError, match="device"):
        rows.masked_select(torch.ones(3, 4, dtype=torch.bool))
