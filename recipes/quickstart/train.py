"""Train with the settings that `autotune search` found for this machine."""

import argparse
import logging
import time

from data import make_dataset
from model import make_step

from autotune import load_tuned_loader


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="?", help="a folder of class folders; default: $QUICKSTART_IMAGES, or drawn")
    parser.add_argument("--epochs", type=int, default=3)
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(name)s: %(message)s")

    dataset = make_dataset(arguments.images)
    loader = load_tuned_loader(dataset)
    step = make_step(len(dataset.classes))
    for epoch in range(1, arguments.epochs + 1):
        began = time.perf_counter()
        loss = float(sum(map(step, loader))) / len(loader)
        print(f"epoch {epoch}: loss {loss:.3f}, {len(dataset) / (time.perf_counter() - began):,.0f} samples/s")


if __name__ == "__main__":
    main()
