"""One of two processes under torchrun. Each scenario trains the same model, and saves how it ends up."""

import contextlib
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import dp_patch

STEPS, MICRO_BATCHES, ROWS = 3, 2, 10  # per process


class Net(nn.Module):
    """Its output depends on state that stock DataParallel drops."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))
        self.register_buffer("gain", torch.ones(()))
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        self.gain = self.gain * 0.9
        self.hidden = self.layers[:2](x)
        return self.layers[2](self.hidden) * self.gain + 0.1 * self.calls


def train(wrap, rows, no_sync=lambda model: [], penalty=False):
    torch.manual_seed(0)
    net, data = Net().cuda(), torch.randn(STEPS, MICRO_BATCHES, 2 * ROWS, 3)
    model, optimizer = wrap(net), torch.optim.SGD(net.parameters(), lr=0.1)
    for batches in data[:, :, rows].cuda():
        for number, x in enumerate(batches, 1):
            with contextlib.ExitStack() as stack:
                for wrapper in no_sync(model) if number < MICRO_BATCHES else []:
                    stack.enter_context(wrapper.no_sync())
                loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
                (loss + net.hidden.square().mean() if penalty else loss).backward()
        optimizer.step()
        optimizer.zero_grad()
    state = {name: tensor.cpu() for name, tensor in net.state_dict().items()}
    return {"state": state, "calls": net.calls, "replications": dp_patch.explain(net).calls}


def main():
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    own, everyone = slice(rank * ROWS, (rank + 1) * ROWS), slice(None)

    def plain(net):
        return DistributedDataParallel(net, device_ids=[0])

    def nested(net):
        return DistributedDataParallel(nn.DataParallel(net, device_ids=[0, 1]))

    results = {"enabled": dp_patch.is_enabled()}
    with contextlib.nullcontext() if torch.cuda.device_count() >= 2 else dp_patch.testing.simulated_devices(2):
        results["plain"] = train(plain, own)
        results["nested"] = train(nested, own)
        results["nested, outer no_sync"] = train(nested, own, lambda model: [model])
        results["nested, inner no_sync"] = train(nested, own, lambda model: [model.module])
        results["nested, both no_sync"] = train(nested, own, lambda model: [model, model.module])
        results["nested, penalty"] = train(nested, own, lambda model: [model, model.module], penalty=True)
        dp_patch.disable()
        results["stock plain"] = train(plain, own)
        results["stock nested"] = train(nested, own)
        results["one device"] = train(lambda net: net, everyone)
        results["one device, penalty"] = train(lambda net: net, everyone, penalty=True)
    torch.save(results, Path(sys.argv[1]) / f"{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
