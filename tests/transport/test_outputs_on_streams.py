"""A program that orders its streams as it must on one device has no race when its tensors are spread."""

import pytest
import torch
from helpers import FEATURES, WIDTH, rows
from ordering import recording
from torch import nn

import dp_patch
from dp_patch._transport.streams import CurrentStreams


def made_on_one_stream_and_gathered_on_another(model, x, main, side):
    side.wait_stream(main)
    with torch.cuda.stream(side):
        output = model(x)
    main.wait_stream(side)
    output.data_ptr()
    return output


def gathered_on_one_stream_and_read_on_another(model, x, main, side):
    output = model(x)
    side.wait_stream(main)
    with torch.cuda.stream(side):
        output.data_ptr()
    return output, output + 1


def gathered_while_another_stream_reads(model, x, main, side):
    output = model(x)
    side.wait_stream(main)
    with torch.cuda.stream(side):
        result = output + 1
    output.data_ptr()
    return output, result


def dropped_after_record_stream(model, x, main, side):
    output = model(x)
    side.wait_stream(main)
    with torch.cuda.stream(side):
        result = output + 1
    output.record_stream(side)
    return result


@pytest.mark.parametrize(
    "program",
    [
        made_on_one_stream_and_gathered_on_another,
        gathered_on_one_stream_and_read_on_another,
        gathered_while_another_stream_reads,
        dropped_after_record_stream,
    ],
)
def test_no_race(program, simulation):
    model = nn.DataParallel(nn.Linear(FEATURES, WIDTH).cuda())
    with dp_patch.enabled(mode="exact"), torch.no_grad(), recording() as log:
        results = program(model, rows(), torch.cuda.current_stream(), torch.cuda.Stream())
        races = set(log.races)
        del results
    assert not races and all(dp_patch.explain(model).shares)


def test_record_stream_gathers_nothing(simulation):
    with dp_patch.enabled(mode="exact"), recording() as log:
        output = nn.DataParallel(nn.Linear(FEATURES, WIDTH).cuda())(rows())
        before = len(log.copies())
        output.record_stream(torch.cuda.Stream())
        assert before and len(log.copies()) == before


def test_what_is_cached_for_some_streams_is_found_again_on_those_alone(devices):
    """Batch norm keeps its constants by such a key, and would else fill them anew for each layer."""
    listed = [torch.device("cuda", index) for index in devices]
    cache = {CurrentStreams(listed)}
    assert CurrentStreams(listed) in cache
    with torch.cuda.stream(torch.cuda.Stream(devices[-1])):
        assert CurrentStreams(listed) not in cache
