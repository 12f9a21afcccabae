"""Rows that are picked or written by number stay spread, in whatever order the numbers come."""

import pytest
import torch
import torch.nn.functional as F
from exact_kit import assert_exact, is_spread, own_gradients
from helpers import model_with
from torch import nn

import dp_patch

COUNT, WIDTH = 48, 8


def numbers(kind):
    generator = torch.Generator().manual_seed(1)
    shuffled = torch.randperm(COUNT, generator=generator)
    return {
        "shuffled": shuffled,
        "each twice": torch.randperm(2 * COUNT, generator=generator) // 2,
        "some": shuffled[:37],
        "in order": shuffled[:20].sort().values,
        "of one part": shuffled[shuffled > 42],
        "one": shuffled.max()[None],
        "none": shuffled[:0],
    }[kind].cuda()


KINDS = ["shuffled", "each twice", "some", "in order", "of one part", "one", "none"]


def step(forward, **attributes):
    def script(wrap):
        model = model_with(forward, layer=nn.Linear(WIDTH, WIDTH), other=nn.Linear(WIDTH, WIDTH), **attributes).double()
        output = wrap(model)(torch.randn(COUNT, WIDTH).double().cuda())
        (output * torch.arange(output.numel()).view(output.shape).cuda()).sin().sum().backward()
        return output, own_gradients(model)

    return script


READS = {
    "rows": lambda h, index: h[index],
    "from the end": lambda h, index: h[index - COUNT],
    "elements": lambda h, index: h[index, index % WIDTH, None],
    "a grid": lambda h, index: h[index[:, None], torch.tensor([3, 0, 5]).cuda()],
    "columns": lambda h, index: h.t()[:, index],
    "index_select": lambda h, index: h.t().index_select(1, index).view(2, WIDTH // 2, len(index)),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("read", READS)
def test_picked_rows_are_one_devices(read, kind, devices):
    script = step(lambda self, x: READS[read](self.layer(x), numbers(kind)))
    reaches_every_part = kind not in ("of one part", "one", "none")  # backward passes over the others
    assert not assert_exact(script, devices, shared=reaches_every_part).gathers


def assigned(h, index, value):
    h[index] = value
    return h


WRITES = {
    "index_add_": lambda h, index, rows: h.index_add_(0, index, rows, alpha=2),
    "index_add": lambda h, index, rows: h.index_add(0, index, rows),
    "index_copy_": lambda h, index, rows: h.index_copy_(0, index, rows),
    "index_put_": lambda h, index, rows: h.index_put_((index - COUNT,), rows, accumulate=True),
    "rows": assigned,
    "elements": lambda h, index, rows: assigned(h, (index, index % WIDTH), rows[:, 0]),
    "columns": lambda h, index, rows: assigned(h.t(), (slice(None), index), rows.t()),
    "one value for all": lambda h, index, rows: assigned(h, index, rows.sum(0)),
    "into a new buffer": lambda h, index, rows: h.new_zeros(h.shape).index_add_(0, index, rows) + h,
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("write", WRITES)
def test_written_rows_are_one_devices(write, kind, devices):
    def forward(self, x):
        index = numbers(kind)
        return WRITES[write](self.layer(x), index, self.other(x)[index])

    assert not assert_exact(step(forward), devices).gathers


def test_a_part_that_gets_no_rows_joins_the_graph(devices):
    def forward(self, x):
        h, index = self.layer(x), numbers("of one part")
        return self.other(torch.zeros_like(h).index_add_(0, index, h[index]))

    assert not assert_exact(step(forward), devices).gathers


@pytest.mark.parametrize("bad", [COUNT, -COUNT - 1])
@pytest.mark.parametrize("use", [lambda h, index: h[index], lambda h, index: assigned(h, index, 1.0)])
def test_a_number_out_of_range_gets_one_devices_error(use, bad, simulation):
    index = torch.cat([numbers("some"), torch.tensor([bad]).cuda()])
    model = model_with(lambda self, x: use(self.layer(x), index), layer=nn.Linear(WIDTH, WIDTH))
    with dp_patch.enabled(mode="exact"), pytest.raises(IndexError, match=f"{bad} is out of bounds .* size {COUNT}"):
        nn.DataParallel(model)(torch.randn(COUNT, WIDTH).cuda())


def test_picked_images_keep_their_memory_format(devices):
    def forward(self, x):
        images = self.layer(x).view(COUNT, 2, 2, 2).permute(0, 3, 1, 2)[numbers("shuffled")]
        return images.permute(0, 2, 3, 1).view(COUNT, -1)

    assert not assert_exact(step(forward), devices).gathers


def test_asking_for_a_samples_size_gathers_nothing(devices):
    def forward(self, x):
        h = self.layer(x)
        return self.other(h) / h[-1].numel() / h[0].size(0)

    assert not assert_exact(step(forward), devices).gathers


@pytest.mark.parametrize(
    "edit", [lambda h, row: row.mul_(2), lambda h, row: h.mul_(2), lambda h, row: row.contiguous()[2:].zero_()]
)
def test_a_sample_is_a_view_of_its_batch(edit, devices):
    def forward(self, x):
        h = self.layer(x)
        row = h[-2]
        edit(h, row)
        return h + row

    assert_exact(step(forward), devices)


def test_a_declared_function_gets_all_of_a_sample(devices):
    total = dp_patch.rowwise(torch.sum)
    assert_exact(step(lambda self, x: self.other(x) * total(self.layer(x)[-1])), devices)


@pytest.mark.skipif(not hasattr(F, "grouped_mm"), reason="this torch has no grouped product")
@pytest.mark.parametrize("ends", [(5, 5, 30, 48), (48, 48, 48, 48), (0, 0, 1, 48), (12, 24, 36, 48)], ids=str)
def test_a_grouped_product_is_shared_out_wherever_its_groups_end(ends, devices):
    def script(wrap):
        def forward(self, x):
            return F.grouped_mm(x, self.experts.mT, offs=torch.tensor(ends, dtype=torch.int32).cuda())

        model = model_with(forward, experts=nn.Parameter(torch.randn(4, 12, WIDTH)))
        x = torch.randn(COUNT, WIDTH).cuda().requires_grad_()
        output = wrap(model)(x)
        output.sin().sum().backward()
        return output, x.grad, model.experts.grad

    assert not assert_exact(script, devices).gathers


def test_an_expert_that_a_tensor_picks_is_sent_once(simulation):
    def forward(self, x, turns):
        return [F.linear(x, self.experts[number]) for number in torch.arange(turns).cuda() % 2]

    model = nn.DataParallel(model_with(forward, experts=nn.Parameter(torch.randn(2, 512, WIDTH))))
    x, sent = torch.randn(COUNT, WIDTH).cuda(), []
    with dp_patch.enabled(mode="exact"):
        for turns in (2, 20):
            start = simulation.bytes_moved
            assert all(map(is_spread, model(x, turns)))
            sent.append(simulation.bytes_moved - start)
    assert sent[1] < 1.1 * sent[0]
