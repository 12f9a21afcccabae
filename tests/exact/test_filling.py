"""Buffers and caches that a forward makes and fills follow the rows, and all else that it makes stays real."""

import io

import pytest
import torch
from exact_kit import assert_exact, is_plain, is_spread, one_step, with_head
from helpers import ROWS, WIDTH, assert_equal, rows
from torch import nn
from torch.utils.checkpoint import checkpoint

import dp_patch

MAKERS = {
    "zeros": lambda h: torch.zeros(len(h), 2 * WIDTH, device=h.device),
    "full": lambda h: torch.full((len(h), 2 * WIDTH), 0.5, device=h.device),
    "new_ones": lambda h: h.new_ones(len(h), 2 * WIDTH),
    "zeroed": lambda h: h.new_empty(len(h), 2 * WIDTH).zero_(),
    "scaled": lambda h: torch.ones(len(h), 2 * WIDTH, device=h.device) * -0.5,
    "converted": lambda h: torch.ones(len(h), 2 * WIDTH, dtype=torch.long, device=h.device).float(),
    "noise": lambda h: torch.randn(len(h), 2 * WIDTH, device=h.device),
    "from the host": lambda h: torch.zeros(len(h), 2 * WIDTH).to(h.device),
}


def assign(buffer, h):
    buffer[:, :WIDTH] = h


def add_to_slice(buffer, h):
    buffer[:, WIDTH:] += h


def after_a_plain_write(buffer, h):
    buffer[:, -1] = 7
    buffer[:, :WIDTH] = h


WRITES = {
    "assignment": assign,
    "a sum into a slice": add_to_slice,
    "a copy into a view": lambda buffer, h: buffer.narrow(1, 2, WIDTH).copy_(h),
    "a sum": lambda buffer, h: buffer.add_(h.repeat(1, 2)),
    "scatter": lambda buffer, h: buffer.scatter_(1, h.argmax(1, keepdim=True), 2.0).add_(h.sum(1, keepdim=True)),
    "after a plain write": after_a_plain_write,
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_filling_a_new_buffer_gathers_nothing(devices, make, write):
    def forward(self, x):
        hidden = self.layer(x)
        write(buffer := make(hidden), hidden)
        return self.head(buffer[:, :WIDTH] * buffer[:, WIDTH:].cos())

    assert not assert_exact(one_step(forward), devices).gathers


def test_a_time_first_buffer_is_split_along_its_second_axis(devices):
    def forward(self, x):
        hidden, outputs = self.layer(x), x.new_zeros(ROWS, len(x), WIDTH)  # as many steps as rows
        for step in range(ROWS):
            outputs[step] = hidden = self.head(hidden).tanh()
        return outputs

    assert not assert_exact(one_step(forward), devices).gathers


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_buffer_is_filled_inside_a_checkpoint(devices, reentrant):
    def block(self, hidden):
        assign(buffer := hidden.new_zeros(len(hidden), 2 * WIDTH), hidden.sin())
        return buffer.square()

    def forward(self, x):
        return self.head(checkpoint(block, self, self.layer(x), use_reentrant=reentrant)[:, :WIDTH])

    assert not assert_exact(one_step(forward), devices).gathers


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_cache_is_sent_once_however_many_tokens_follow(simulation, mode):
    def forward(self, x, tokens):
        cache, hidden = x.new_zeros(len(x), tokens, WIDTH), self.layer(x)
        for place in range(tokens):
            hidden = self.head(hidden + cache.mean(1)).tanh()  # it is read before it is written
            cache[:, place] = hidden
        return hidden

    def traffic(tokens):
        start = simulation.bytes_moved
        with mode():
            model(x, tokens)
        return simulation.bytes_moved - start

    model, x = nn.DataParallel(with_head(forward), [0, 1]), rows()
    with dp_patch.enabled(mode="exact"):
        assert traffic(80) < 10 * traffic(8)


ALIASES = {
    "a view": lambda buffer: buffer.view(-1),
    "two views": lambda buffer: buffer.t()[:],
    "detached": torch.Tensor.detach,
    "its data": lambda buffer: buffer.data,
}


@pytest.mark.parametrize("alias_of", ALIASES.values(), ids=ALIASES)
def test_an_alias_goes_on_showing_the_writes(devices, alias_of):
    def forward(self, x):
        hidden = self.layer(x)
        alias = alias_of(buffer := MAKERS["zeros"](hidden))
        assign(buffer, hidden)
        return self.head(hidden) + alias.square().sum()

    assert_exact(one_step(forward), devices)


def test_a_view_keeps_its_shape_when_the_list_that_gave_it_is_edited(devices):
    def forward(self, x):
        hidden, buffer, shape = self.layer(x), x.new_zeros(len(x), 1, WIDTH), [len(x), WIDTH]
        view = buffer.view(shape)
        shape.insert(1, 1)
        view.copy_(hidden)
        return self.head(buffer[:, 0] + view)

    assert not assert_exact(one_step(forward), devices).gathers


def test_a_tensor_whose_address_may_be_known_is_never_replaced(exact):
    def forward(self, x, given):
        hidden, seen, untouched = self.layer(x), *(x.new_zeros(len(x), WIDTH) for _ in range(2))
        address = seen.data_ptr()
        for buffer in (seen.float(), given.type_as(untouched), self.kept):
            buffer.copy_(hidden)
        assert all(map(is_plain, (seen, given, self.kept, untouched))) and seen.data_ptr() == address
        return hidden

    model = with_head(forward, kept=rows(ROWS, WIDTH))
    assert_equal(model.kept, nn.DataParallel(model, exact)(rows(), rows(ROWS, WIDTH)))


def test_a_filled_buffer_keeps_its_attributes_and_is_saved_plain(exact):
    def forward(self, x):
        buffer = x.new_zeros(len(x), WIDTH)
        buffer.note = "kept"
        return buffer.copy_(self.layer(x))

    model, x, file = with_head(forward), rows(), io.BytesIO()
    with torch.no_grad():
        output = nn.DataParallel(model, exact)(x)
    assert is_spread(output)
    torch.save(output, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert b"dp_patch" not in file.getvalue() and vars(loaded) == {"note": "kept"}
    assert_equal(loaded, model.layer(x))
