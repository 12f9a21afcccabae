"""What a trace is made of. csrc/trace.cpp writes it, `_clock` reads times from it, and `_races` faults."""

from typing import NamedTuple

Queue = tuple[int, int]  # a device, and one of its streams


class Access(NamedTuple):
    """One operand or result of a kernel."""

    allocation: int  # its storage's address, or 0 on the host
    begin: int  # in bytes, within the storage
    end: int
    is_written: bool
    shape: list[int]
    item_bytes: int
    bytes: int  # those that are touched


class Entry(NamedTuple):
    """One request of the host's.

    ======================  ===========================  ==========================================
    ``kind``                ``name``                     ``number``
    ======================  ===========================  ==========================================
    kernel                  the operator
    copy, host copy         ``copy_``                    whether it is ``non_blocking``
    collective              such as ``all_reduce``       its bytes
    record, wait                                         the event
    synchronize             stream, event or device      the event, or the device
    allocate, free, lend                                 the allocation; lend is ``record_stream``
    host                    (only time has passed)
    ======================  ===========================  ==========================================
    """

    kind: str
    name: str
    thread: int  # 0 has started the trace; -1 stands for the allocator
    host_seconds: float  # CPU time of that thread since its last entry
    in_python: bool  # so that it competes for the GIL
    queues: list[Queue]  # for a copy, the source's comes first
    accesses: list[Access]
    number: int
