"""A simulation reaches the threads that need it, and leaves nothing behind."""

import queue
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import dp_patch
from benchmarks.unchecked import unchecked_devices
from dp_patch.testing import simulated_devices


def mode_count():
    return torch._C._len_torch_function_stack() + torch._C._len_torch_dispatch_stack()


def step():
    net = nn.Linear(2, 2).cuda()
    nn.DataParallel(net)(torch.ones(4, 2).cuda()).sum().backward()
    return net.weight.grad.device


def snapshot():
    owners = [module for name, module in sys.modules.copy().items() if name.split(".")[0] == "torch"]
    owners += [torch.Tensor, torch.UntypedStorage, torch.cuda.device, torch.autograd.Function, torch.autograd.Variable]
    owners += [nn.RNNBase, threading.Thread, ThreadPoolExecutor]
    attributes = {(id(owner), name): id(value) for owner in owners for name, value in vars(owner).items()}
    return attributes, list(torch.serialization._package_registry), torch._C._jit_texpr_fuser_enabled()


class Whereabouts(nn.Module):
    def forward(self, x):
        return x.new_tensor([x.get_device()])


class Worker:
    """A long-lived thread that runs jobs."""

    def __init__(self):
        self.jobs, self.results = queue.SimpleQueue(), queue.SimpleQueue()
        threading.Thread(target=self.serve, daemon=True).start()

    def serve(self):
        for job in iter(self.jobs.get, None):
            self.results.put(job())

    def run(self, job):
        self.jobs.put(job)
        return self.results.get(timeout=30)

    def close(self):
        self.jobs.put(None)


def guarded_job():
    with torch.cuda.device(1), torch.cuda.stream(torch.cuda.current_stream(1)):
        return (torch.ones(1).cuda() + 1).get_device(), mode_count()


@pytest.mark.parametrize(("n", "error"), [(0, ValueError), (65, ValueError), (2.0, TypeError), (True, TypeError)])
def test_a_bad_count_is_refused_at_once(n, error):
    with pytest.raises(error, match=f"number of simulated devices.*{n}"):
        simulated_devices(n)


@pytest.mark.parametrize("devices", [simulated_devices, unchecked_devices])
def test_torch_is_restored_even_after_an_interrupt(devices):
    with devices(2):
        step()
    before = snapshot()
    with pytest.raises(KeyboardInterrupt), devices(2):
        assert snapshot() != before
        raise KeyboardInterrupt
    assert snapshot() == before
    assert mode_count() == 0


def test_tensors_are_on_the_cpu_afterwards():
    with simulated_devices(2):
        x = torch.ones(2, device=1, requires_grad=True)
        loss = x.to(0).sum()
    loss.backward()
    assert (x + torch.ones(2)).device == x.grad.device == torch.device("cpu")


def test_a_function_imported_during_a_simulation_follows_torch():
    real = torch.cuda.device_count()
    with simulated_devices(17):
        from torch.cuda import device_count
    assert device_count() == real
    with simulated_devices(18):
        assert device_count() == 18


def test_a_decorated_function_gets_a_fresh_simulation_for_each_call():
    @simulated_devices(3)
    def allocate():
        return torch.ones(2).cuda(2), torch.cuda.memory_allocated(2)

    assert [size for _, size in (allocate(), allocate())] == [8, 8]


def test_a_nested_simulation_of_the_same_size_joins_the_outer_one():
    with simulated_devices(2) as outer:
        with simulated_devices(2):
            tensor = torch.ones(1).cuda().to(1)
        assert (tensor.get_device(), outer.bytes_moved) == (1, 4)


@simulated_devices(2)
def test_a_conflicting_simulation_is_refused_and_harms_nothing():
    with pytest.raises(RuntimeError, match="inside a simulation of 2"), simulated_devices(3):
        pass
    with ThreadPoolExecutor(1) as pool, pytest.raises(RuntimeError, match="already being simulated"):
        pool.submit(simulated_devices(2)(step)).result()
    assert step() == torch.device("cuda:0")


def test_a_pool_takes_part_job_by_job():
    with ThreadPoolExecutor(1) as older, ThreadPoolExecutor(1) as newer:
        older.submit(int).result()
        with simulated_devices(2):
            assert older.submit(step).result() == newer.submit(step).result() == torch.device("cuda:0")
        assert older.submit(mode_count).result() == newer.submit(mode_count).result() == 0


def test_an_older_thread_takes_part_guard_by_guard():
    worker = Worker()
    with simulated_devices(2):
        for _ in range(2):
            assert worker.run(guarded_job) == (1, 2)
            assert worker.run(mode_count) == 0
    worker.close()


def test_replicas_go_on_from_one_simulation_to_the_next():
    with dp_patch.enabled(mode="replicas"):
        for count in (2, 2, 3):
            with simulated_devices(count):
                output = nn.DataParallel(Whereabouts())(torch.ones(count, 1).cuda())
                assert output.is_cuda and output.tolist() == list(range(count))


def test_a_thread_started_in_a_simulation_takes_part_in_each_later_one_and_sees_the_cpu_between():
    with simulated_devices(2):
        worker = Worker()
        for _ in range(2):
            assert worker.run(step) == torch.device("cuda:0")
            assert worker.run(guarded_job) == (1, 2)
        tensor = torch.ones(2, device=1)
    assert worker.run(lambda: (tensor + torch.ones(2)).device) == torch.device("cpu")
    with simulated_devices(2):
        assert worker.run(step) == torch.device("cuda:0")
        assert worker.run(guarded_job) == (1, 2)
    worker.close()
