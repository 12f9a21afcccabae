"""Views and in-place edits keep their meaning, of spread tensors and of weights."""

import pytest
import torch
import torch.nn.functional as F
from exact_kit import assert_exact, one_step, own_gradients, with_head
from helpers import ROWS, WIDTH, assert_like_one_device, model_with, rows
from torch import nn


def _transposed_in_place(h):
    h.t_()
    h[0] += 1
    h.t_()


def _through_data(h):
    h.data = h.data.flip(0)


def _under_inference_mode(h):
    with torch.inference_mode():
        h.detach()[1].zero_()


EDITS = {
    "one row": lambda h: h[3].mul_(2),
    "rows of two devices": lambda h: h[5:15].mul_(3),
    "a flat view with a step": lambda h: h.view(-1)[::7].zero_(),
    "the transpose": lambda h: h.T[2].add_(1),
    "the diagonal": lambda h: h.diagonal().neg_(),
    "along the split axis": lambda h: h.cumsum_(0),
    "an operator without a rule": lambda h: h.renorm_(2, 1, 0.5),
    "inplace=True": lambda h: F.relu(h, inplace=True),
    "out=": lambda h: torch.cumsum(h.detach().clone(), 0, out=h.detach()),
    "by a mask": lambda h: h.__setitem__(h > 0.3, 0.3),
    "by row numbers": lambda h: h.__setitem__(torch.tensor([0, 19, 4]), h[5] * 2),
    "from other rows": lambda h: h.__setitem__(slice(0, 10), h[10:] * 2),
    "a column from a plain tensor": lambda h: h.__setitem__((slice(None), 1), torch.arange(ROWS).cuda()),
    "a detached view": lambda h: h.detach()[:, 1:][7].zero_(),
    "its geometry": _transposed_in_place,
    "data": _through_data,
    "inference mode": _under_inference_mode,
    "a copy that contiguous() made": lambda h: h.T.contiguous().zero_(),
    "a copy that reshape() made": lambda h: h[:, :3].reshape(-1).zero_(),
    "the input of dropout that is off": lambda h: F.dropout(h, training=False).mul_(2),
    "a view that einsum made": lambda h: torch.einsum("ij->ji", h).mul_(2),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_shows_in_the_tensor_and_in_its_views(edit, devices):
    def forward(self, x):
        h = self.layer(x)
        columns, later_rows, constant = h[:, :2], h[8:], h.detach()
        EDITS[edit](h)
        return self.head(h) + columns.sum(1, keepdim=True) + later_rows.mean() + constant

    assert_exact(one_step(forward), devices)


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_shows_without_version_counters(edit, devices):
    def forward(self, x):
        h = self.layer(x)
        columns = h[:, :2]
        before = self.head(h)
        EDITS[edit](h)
        return before + self.head(h) + columns.sum(1, keepdim=True)

    assert_exact(torch.inference_mode()(lambda wrap: wrap(with_head(forward))(rows())), devices)


@pytest.mark.devices(4)
def test_parts_of_one_row_alias_as_the_whole_would(devices):
    def forward(self, x):
        h = self.layer(x)
        time_first = h.transpose(0, 1)
        time_first.contiguous().zero_()
        scaled = time_first * 2
        scaled.contiguous().zero_()
        return h, scaled, scaled.transpose(0, 1).view(4, -1), scaled.is_contiguous()

    assert_exact(lambda wrap: wrap(model_with(forward))(rows(4, 5, 3)), devices)


def _optimizer_step(model):
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    torch.optim.Adam(model.parameters(), lr=0.1, foreach=True).step()
    model.zero_grad()


WEIGHT_EDITS = {
    "through data": lambda model: model.layer.weight.data.mul_(0.5),
    "data assigned": lambda model: setattr(model.layer.weight, "data", model.layer.weight.data + 1),
    "an alias from before the call": lambda model: model.alias[0].zero_(),
    "an operator without a rule": lambda model: model.layer.weight.data.renorm_(2, 0, 0.1),
    "frozen": lambda model: model.layer.weight.requires_grad_(False),
    "replaced": lambda model: setattr(model.layer, "weight", nn.Parameter(model.layer.weight.detach() * 3)),
    "an optimizer": _optimizer_step,
    "load_state_dict": lambda model: model.load_state_dict({k: v * 2 for k, v in model.state_dict().items()}),
}


@pytest.mark.parametrize("edit", WEIGHT_EDITS)
@pytest.mark.parametrize("broadcast", ["always", "changed"])
def test_a_weight_that_is_edited_between_two_uses(edit, broadcast, devices):
    def forward(self, x):
        with torch.no_grad():
            first = self.layer(x)
        WEIGHT_EDITS[edit](self)
        return first * self.layer(x)

    def script(wrap):
        model = model_with(forward)
        model.alias = model.layer.weight.data
        outputs = [wrap(model)(rows()) for _ in range(2)]
        outputs[1].sum().backward()
        return outputs, own_gradients(model)

    assert_exact(script, devices, broadcast=broadcast)


@pytest.mark.parametrize("edit", ["through data", "data assigned"])
def test_backward_sees_a_hidden_edit_of_a_weight_as_on_one_device(edit, devices):
    def forward(self, x):
        output = self.layer(self.first(x)) + (self.first(x)[:, None] * self.layer.weight).sum(2)
        WEIGHT_EDITS[edit](self)
        return output

    assert_exact(lambda wrap: one_step(forward, first=nn.Linear(3, 3))(wrap), devices)


def test_an_edit_of_a_saved_weight_raises_as_on_one_device(exact):
    def forward(self, x):
        output = self.head(self.layer(x))
        with torch.no_grad():
            self.head.weight.mul_(2)
        return output

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        nn.DataParallel(with_head(forward), exact)(rows()).sum().backward()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("edit", [lambda mask: mask[3].zero_(), lambda mask: mask.data.renorm_(1, 0, 1)], ids="ab")
def test_a_mask_that_is_edited_between_two_uses(mode, edit, devices):
    def forward(self, x):
        mask, h = torch.ones(ROWS, WIDTH, device=x.device), self.layer(x)
        first = h * mask
        edit(mask)
        return first + h * mask

    assert_exact(mode()(lambda wrap: wrap(model_with(forward))(rows())), devices)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_views_of_a_mask_that_is_edited_through_another_alias(mode, devices):
    def forward(self, x):
        mask, h = torch.ones(ROWS, WIDTH, device=x.device), self.layer(x)
        alias = mask.data
        first = h + mask[:, :1] + mask[0]
        alias.mul_(3)
        return first + mask[:, :1] * mask[0] + (h + mask[:, :1] + mask[0])

    assert_exact(mode()(lambda wrap: wrap(model_with(forward))(rows())), devices)


def test_embedding_with_max_norm_edits_its_weight(devices):
    def forward(self, x):
        before = self.layer(x) @ self.words.weight.T.clone()
        return self.head(self.words(torch.arange(ROWS).cuda() % 4)) @ self.words.weight.T + before

    assert_exact(lambda wrap: one_step(forward, words=nn.Embedding(5, WIDTH, max_norm=1.0))(wrap), devices)


def _memory_bank(self, h):
    logits = h @ self.bank.t()
    self.bank.data[:4] = h.detach()[:4]
    return logits


def _plain_rows(self, h):
    product = h * self.bank
    self.bank.data.mul_(-2)
    return product


def _saved_result(self, h):
    k = h.sigmoid()
    k.data[0] = 0.25
    return k


def _saved_input(self, h):
    y = self.head(h)
    h.data = h.data.sign()
    return y


@pytest.mark.parametrize("use", [_memory_bank, _plain_rows, _saved_result, _saved_input])
def test_backward_sees_an_edit_through_data_as_on_one_device(use, devices):
    def script(wrap):
        return one_step(lambda self, x: use(self, self.layer(x)), bank=rows(ROWS, WIDTH))(wrap)

    assert_exact(script, devices)


def test_an_output_can_be_assigned_as_data(devices):
    def script(wrap):
        model, queue = with_head(lambda self, x: self.layer(x)), torch.zeros(3).cuda()
        queue.data = wrap(model)(rows()).detach()
        model.head.weight.data = wrap(model)(rows())[:WIDTH]
        return queue + 1, model.head.weight * 1

    assert_exact(script, devices)


@pytest.mark.parametrize("mode", ["auto", "exact", "replicas"])
def test_a_head_that_the_last_call_left_unused_can_be_resized(mode, devices):
    def forward(self, x, name):
        return self.heads[name](self.layer(x))

    def script(wrap):
        heads = nn.ModuleDict({"old": nn.Linear(WIDTH, 2), "new": nn.Linear(WIDTH, 2, bias=False)})
        model = model_with(forward, heads=heads)
        call = wrap(model)
        for _ in range(3):
            loss = call(rows(), "old").sum()
            loss.backward()
        model.zero_grad()
        heads["new"].weight.data = rows(5, WIDTH)
        call(rows(), "new").sum().backward()
        return loss, heads["new"].weight.grad

    assert_like_one_device(script, devices, mode=mode)


@pytest.mark.parametrize("use", [lambda h, t: h @ t[0], lambda h, t: h @ t[0].T, lambda h, t: h * t[1]])
def test_backward_sees_data_that_was_assigned_to_a_plain_tensor_as_on_one_device(use, devices):
    def forward(self, x):
        tensors = rows(WIDTH, WIDTH), rows(len(x), WIDTH)
        output = use(self.layer(x), tensors)
        for tensor in tensors:
            tensor.data = tensor + 1
        return output

    assert_exact(one_step(forward), devices)
