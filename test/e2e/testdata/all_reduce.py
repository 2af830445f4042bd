"""An ordinary torchrun script: it knows nothing of Lockstep."""

import argparse
import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing.errors import record


@record
def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--fail-once", type=int, help="the rank that fails in the first attempt")
    args = parser.parse_args()
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])

    dist.init_process_group("gloo", init_method="env://")
    rank = dist.get_rank()
    dist.barrier()
    if rank == args.fail_once and attempt == 0:
        raise RuntimeError(f"rank {rank} fails")
    total = torch.tensor([rank + 1])
    dist.all_reduce(total)
    sys.stdout.write(f"attempt {attempt}: rank {rank} of {dist.get_world_size()} has {total.item()}\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
