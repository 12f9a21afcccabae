"""A stand-in for one process of DistributedDataParallel, whose peers take as long as it does."""

import contextlib
from collections.abc import Iterator

import fakecuda
import torch
from torch import Tensor, nn

_BUCKET_BYTES = 25 << 20


class OneProcessOfDdp(nn.Module):
    """Gradients are copied into buckets, which a side stream all-reduces during backward."""

    def __init__(self, net: nn.Module, ranks: int) -> None:
        super().__init__()
        self.net = net
        self._ranks = ranks
        self._stream = torch.cuda.Stream()
        self._syncs = True
        self._bucket: list[Tensor] = []
        for weight in net.parameters():
            if weight.requires_grad:
                weight.register_post_accumulate_grad_hook(self._add_gradient)

    def forward(self, *args: object, **kwargs: object) -> object:
        return self.net(*args, **kwargs)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        self._syncs = False
        yield
        self._syncs = True

    def finish_backward(self) -> None:
        self._reduce_bucket()
        torch.cuda.current_stream().wait_stream(self._stream)

    def _add_gradient(self, weight: Tensor) -> None:
        if self._syncs and weight.grad is not None:
            self._bucket.append(weight.grad)
            if self._bytes_in_bucket() >= _BUCKET_BYTES:
                self._reduce_bucket()

    def _bytes_in_bucket(self) -> int:
        return sum(gradient.nbytes for gradient in self._bucket)

    def _reduce_bucket(self) -> None:
        if not self._bucket:
            return
        torch._foreach_div_(self._bucket, self._ranks)  # it costs what DDP's copy into the bucket does
        self._stream.wait_stream(torch.cuda.current_stream())
        fakecuda.note_all_reduce(self._bytes_in_bucket(), self._ranks, device=0, stream_id=self._stream.stream_id)
        self._bucket = []
