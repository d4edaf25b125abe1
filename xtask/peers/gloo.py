"""Prints the median seconds of an all-reduce between two processes through PyTorch's Gloo.

Usage: gloo.py ELEMENTS WARM_UP TIMED
"""

import statistics
import sys
import tempfile
import time

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import spawn


def measure(rank: int, folder: str, elements: int, warm_up: int, timed: int) -> None:
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    tensor = torch.zeros(elements)
    seconds = []
    for _ in range(warm_up + timed):
        dist.barrier()
        began = time.perf_counter()
        dist.all_reduce(tensor)
        seconds.append(time.perf_counter() - began)
    if rank == 0:
        print(statistics.median(seconds[warm_up:]))
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        spawn(measure, (scratch, *map(int, sys.argv[1:])), nprocs=2)
