"""By default, weights that need no gradient stay on their devices, where that pays. None is ever stale."""

import pytest
import torch
from helpers import assert_equal, assert_like_stock, model_with
from torch import nn
from training import backward, batch, in_both_modes, on_new_streams, stack, train

import dp_patch
from dp_patch._transport import kept


@pytest.fixture
def checks(monkeypatch):
    """A list that grows by one for each check of kept copies, which is what makes the host wait."""
    made, compare = [], kept._Comparison.changed
    monkeypatch.setattr(kept._Comparison, "changed", lambda *args, **kw: made.append(None) or compare(*args, **kw))
    return made


def size_of(net):
    return sum(weight.nbytes for weight in net.parameters())


def sent_by(net, step):
    before = dp_patch.explain(net).bytes_sent
    step()
    return dp_patch.explain(net).bytes_sent - before


@in_both_modes
def test_a_frozen_body_of_32_megabytes_is_sent_once_and_checked_once_a_call(devices, checks, mode):
    net = nn.Sequential(nn.Linear(16, 2000), stack(2, 2000), nn.Linear(2000, 2)).cuda()
    net[:-1].requires_grad_(False)
    model = nn.DataParallel(net, devices)
    with dp_patch.enabled(mode=mode):
        sent = [sent_by(net, lambda: backward(model)) for _ in range(4)]
    assert sent == [size_of(net), *[size_of(net[-1])] * 3] and len(checks) == 3


@in_both_modes
def test_a_small_model_is_neither_kept_nor_checked(devices, checks, mode):
    model = nn.DataParallel(net := stack(), devices)
    with dp_patch.enabled(mode=mode), torch.no_grad():
        assert [sent_by(net, lambda: model(batch())) for _ in range(3)] == [size_of(net)] * 3
    assert not checks


@in_both_modes
@pytest.mark.parametrize("without_grad", [torch.no_grad, torch.inference_mode])
def test_evaluation_keeps_the_weights_until_training_goes_on(simulation, small_buckets, mode, without_grad):
    model = nn.DataParallel(net := stack())
    with dp_patch.enabled(mode=mode):
        with without_grad():
            assert [sent_by(net, lambda: model(batch())) for _ in range(3)] == [3 * size_of(net), 0, 0]
        assert torch.cuda.memory_allocated(1) >= size_of(net)
        backward(model)
        assert torch.cuda.memory_allocated(1) == 0


def test_a_method_that_turns_gradients_off_itself_keeps_the_weights(devices, small_buckets):
    net = model_with(lambda self, x: self.body(x), body=stack())
    type(net).predict = torch.no_grad()(lambda self, x: self.body(x))
    with dp_patch.enabled():
        model = nn.DataParallel(net, devices)
        assert [sent_by(net, lambda: model.predict(batch())) for _ in range(3)] == [size_of(net.body), 0, 0]


@in_both_modes
def test_an_averaged_teacher_is_checked_only_rarely_and_kept_again_once_it_rests(devices, small_buckets, checks, mode):
    model, x = nn.DataParallel(net := stack(4), devices), batch()
    with dp_patch.enabled(mode=mode), torch.no_grad():
        for _ in range(20):
            for weight in net.parameters():
                weight.data.mul_(0.99)
            assert_equal(model(x), net(x))
        assert len(checks) == 2
        assert [sent_by(net, lambda: model(x)) for _ in range(90)][-1] == 0


@in_both_modes
def test_a_write_that_leaves_no_trace_is_seen_however_long_the_weights_have_rested(devices, small_buckets, mode):
    model, x = nn.DataParallel(net := stack(), devices), batch()
    with dp_patch.enabled(mode=mode), torch.no_grad():
        for layer in (net[0], net[-2], net[6]):
            assert [sent_by(net, lambda: model(x)) for _ in range(4)][-1] == 0
            layer.bias.data[3] += 1
            assert_equal(model(x), net(x))


@pytest.mark.distinct_devices
def test_a_rowwise_functions_write_to_another_devices_copy_does_not_last(devices, small_buckets):
    aliases = []
    note = dp_patch.rowwise(lambda h, bias: aliases.append(bias.data) or h)
    net = model_with(lambda self, x, shows: note(x, self.body[0].bias) if shows else self.body(x), body=stack())
    model, x = nn.DataParallel(net, devices), batch()
    with dp_patch.enabled(mode="exact"), torch.no_grad():
        for shows in (False, False, True, False, False):
            model(x, shows)
        aliases[-1].add_(1)
        assert_equal(model(x, False), net.body(x))


@in_both_modes
def test_copies_are_not_shared_between_streams(devices, small_buckets, mode):
    model, x = nn.DataParallel(net := stack(), devices), batch()
    with dp_patch.enabled(mode=mode), torch.no_grad():
        model(x)
        with on_new_streams(devices):
            assert [sent_by(net, lambda: model(x)) for _ in range(2)] == [size_of(net), 0]


def test_replicas_with_kept_weights_keep_the_bits_of_stock(devices, small_buckets):
    def script(wrap):
        net = nn.Sequential(nn.Linear(16, 7), nn.Linear(7, 33), stack(3, 33), nn.Linear(33, 5)).cuda()
        net[1:3].requires_grad_(False)
        return train(wrap(net))

    assert_like_stock(script, devices)


@in_both_modes
@pytest.mark.parametrize("broadcast", ["auto", "always"])
def test_running_out_of_memory_while_copies_are_kept_names_the_remedies(simulation, small_buckets, mode, broadcast):
    def run_out(*_):
        raise torch.cuda.OutOfMemoryError("CUDA out of memory.")

    model = nn.DataParallel(net := stack())
    with dp_patch.enabled(mode=mode, broadcast=broadcast), torch.no_grad():
        model(batch())
        with net[2].register_forward_hook(run_out), pytest.raises(torch.cuda.OutOfMemoryError) as caught:
            model(batch())
        notes = "".join(getattr(caught.value, "__notes__", ()))
        assert ('broadcast="always"' in notes and "release" in notes) == (broadcast == "auto")
        del caught
        dp_patch.release(model)
        assert torch.cuda.memory_allocated(1) < size_of(net) / 4
