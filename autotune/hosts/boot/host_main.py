"""Starts the host of a `dataset` config. Spawned workers import this file again, hence the guard."""

import sys

if __name__ == "__main__":
    if sys.argv[1:2] == ["torchrun"]:
        from torch.distributed import run

        run.main([*sys.argv[2:], __file__, "rank"])
    else:
        from autotune.hosts.factories import main

        main(distributed=sys.argv[1:] == ["rank"])
