"""DP_PATCH=1 under torchrun, with two gloo processes on loopback."""

import socket
import sys
from pathlib import Path

import pytest
import torch
from helpers import assert_equal

pytestmark = pytest.mark.skipif(
    not (torch.distributed.is_available() and torch.distributed.is_gloo_available()), reason="needs gloo"
)


@pytest.fixture(scope="module")
def ranks(installed, tmp_path_factory):
    """What each process of distributed_job.py has saved."""
    folder = tmp_path_factory.mktemp("ranks")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    job = Path(__file__).with_name("distributed_job.py")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    installed.run(*torchrun, job, folder, DP_PATCH="1", DP_PATCH_MODE="replicas", GLOO_SOCKET_IFNAME=loopback)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


def test_plain_ddp_is_untouched(ranks):
    for results in ranks:
        assert results["enabled"]
        assert_equal(results["plain"], results["stock plain"], exact=True)
        assert_equal(results["plain"], results["one device"])
        assert results["plain"]["replications"] == 0


@pytest.mark.parametrize("no_sync", ["", ", outer no_sync", ", inner no_sync", ", both no_sync"])
def test_ddp_around_data_parallel_trains_like_one_device(ranks, no_sync):
    for results in ranks:
        got, expected = results[f"nested{no_sync}"], results["one device"]
        assert_equal(got["state"], expected["state"])
        assert got["replications"] == got["calls"] == expected["calls"]
        assert not torch.allclose(results["stock nested"]["state"]["layers.0.weight"], got["state"]["layers.0.weight"])


def test_a_loss_on_stored_state_is_averaged_across_processes(ranks):
    for results in ranks:
        assert_equal(results["nested, penalty"]["state"], results["one device, penalty"]["state"])
