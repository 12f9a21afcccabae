"""Moving weights and gradients beside the devices' work changes no result. These tests suit the stream sanitizer."""

import warnings

import pytest
import torch
from helpers import assert_equal, assert_like_one_device, assert_like_stock, model_with
from torch import nn
from training import SCRIPTS, backward, batch, in_both_modes, in_threads, plain_steps, stack, train

import dp_patch
from dp_patch._transport import streams

pytestmark = pytest.mark.usefixtures("small_buckets")


@pytest.fixture
def side_streams(monkeypatch):
    """A list that grows whenever a side stream is used."""
    uses, find = [], streams._side_stream
    monkeypatch.setattr(streams, "_side_stream", lambda *key: uses.append(key) or find(*key))
    return uses


@pytest.mark.devices(3)
@in_both_modes
@pytest.mark.parametrize("script", [*SCRIPTS.values(), in_threads], ids=lambda script: script.__name__)
@pytest.mark.slow
def test_training_gives_the_results_of_one_device(devices, side_streams, mode, script):
    assert_like_one_device(script, devices, mode=mode)
    assert side_streams or (mode, script.__name__) == ("replicas", "gradients_by_request")


@in_both_modes
def test_overlap_off_uses_no_side_stream(devices, side_streams, mode):
    assert_like_one_device(plain_steps, devices, mode=mode, overlap="off")
    assert not side_streams


def test_replicas_on_two_devices_keep_the_bits_of_stock(devices, side_streams):
    assert_like_stock(plain_steps, devices)
    assert side_streams


@pytest.mark.devices(4)
def test_replicas_keep_the_bits_of_stock_on_more_devices_without_overlap_or_within_one_bucket(devices):
    assert_like_stock(lambda wrap: train(wrap(stack(1))), devices)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DP_PATCH_OVERLAP", "off")
        assert_like_stock(plain_steps, devices)


@pytest.mark.devices(4)
@in_both_modes
def test_sums_have_the_same_bits_in_every_run(devices, mode):
    def run():
        torch.manual_seed(0)
        with dp_patch.enabled(mode=mode):
            return plain_steps(lambda net: nn.DataParallel(net, devices))

    assert_equal(run(), run(), exact=True)


def test_unused_buckets_get_zeros_on_replicas_as_in_stock(devices):
    def script(wrap):
        backward(wrap(net := model_with(lambda self, x: self.body(x), body=stack(), spare=stack())))
        return {name: weight.grad for name, weight in net.named_parameters()}

    assert_like_stock(script, devices)


def test_weights_that_an_exact_call_no_longer_uses_get_no_gradient_and_call_no_hook(devices):
    def script(wrap):
        net = model_with(lambda self, x, depth: self.body[:depth](x), body=stack())
        model, calls = wrap(net), []
        model(batch(), 16)
        out = model(batch(), 2)
        for weight in net.body[2:].parameters():
            weight.register_hook(calls.append)
            weight.register_post_accumulate_grad_hook(calls.append)
        out.sum().backward()
        return calls, [weight.grad for weight in net.parameters()]

    assert_like_one_device(script, devices, mode="exact")


def test_a_weight_that_is_edited_while_it_is_on_its_way_is_sent_again(devices):
    def forward(self, x):
        h = self.body[:2](x)
        self.body[4].weight.data.mul_(-1)
        return self.body[2:](h)

    assert_like_one_device(lambda wrap: train(wrap(model_with(forward, body=stack()))), devices, mode="exact")


@pytest.mark.devices(3)
@in_both_modes
@pytest.mark.parametrize("overlap", ["on", "off"])
def test_it_works_without_nccl(devices, without_nccl, mode, overlap):
    with pytest.warns(UserWarning, match="NCCL"):
        backward(nn.DataParallel(stack(), devices))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*NCCL")
        for name in ("accumulation", "sparse_gradients", "second_derivatives"):
            assert_like_one_device(SCRIPTS[name], devices, mode=mode, overlap=overlap)


@in_both_modes
def test_a_graph_capture_gets_neither_side_streams_nor_kept_copies(devices, side_streams, monkeypatch, mode):
    net = stack()
    net[:8].requires_grad_(False)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with dp_patch.enabled(mode=mode):
        train(nn.DataParallel(net, devices))
    assert not side_streams and not dp_patch.explain(net).bytes_skipped


@pytest.mark.parametrize("broadcast", ["always", "changed"])
def test_copies_keep_their_memory_format_and_alignment_in_exact_calls(devices, broadcast):
    seen = []
    note = dp_patch.rowwise(lambda x, *own: seen.extend((w.stride(), w.data_ptr() % 16) for w in own) or x)
    body = nn.Sequential(*(nn.Conv2d(7, 7, 3, padding=1) for _ in range(4)))
    net = model_with(lambda self, x: note(self.body(x), *self.body.parameters()), body=body)
    model = nn.DataParallel(net.to(memory_format=torch.channels_last), devices)
    with dp_patch.enabled(mode="exact", broadcast=broadcast):
        for _ in range(3):
            model(torch.randn(4, 7, 5, 5).cuda())
    assert seen == [(weight.stride(), 0) for weight in body.parameters()] * 3 * len(devices)


@pytest.mark.parametrize("frozen", [False, True])
def test_an_rnns_weights_are_one_buffer_on_each_device_and_are_sent_once(devices, frozen):
    def places(weights):
        storages = {(weight.untyped_storage().data_ptr(), weight.untyped_storage().nbytes()) for weight in weights}
        return [size for _, size in storages], [weight.storage_offset() for weight in weights]

    seen = []
    note = dp_patch.rowwise(lambda x, *weights: seen.append(places(weights)) or x)

    def forward(self, x):
        for _ in range(3):
            self.rnn.flatten_parameters()
            x = self.rnn(x)[0]
        return note(x, *self.rnn.parameters())

    net = model_with(forward, rnn=nn.LSTM(9, 9, 2, batch_first=True)).requires_grad_(not frozen)
    del net.layer
    with dp_patch.enabled(mode="exact"):
        for _ in range(3):
            nn.DataParallel(net, devices)(torch.randn(4, 5, 9).cuda())
    assert seen == [places(list(net.parameters()))] * 3 * len(devices) and len(seen[0][0]) == 1
    assert dp_patch.explain(net).bytes_sent == (1 if frozen else 3) * sum(own.nbytes for own in net.parameters())


def test_an_rnn_that_flattens_its_weights_at_every_step_trains_as_on_one_device(devices):
    def forward(self, x):
        h, state = self.body(x)[:, None], None
        for _ in range(3):
            self.rnn.flatten_parameters()
            h, state = self.rnn(h, state)
        return h

    def script(wrap):
        return train(wrap(model_with(forward, body=stack(2), rnn=nn.GRU(16, 16, batch_first=True))))

    assert_like_one_device(script, devices, mode="exact")
