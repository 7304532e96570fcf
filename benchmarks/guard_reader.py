"""Read small files whenever the benchmark asks, and answer with the time taken."""

import glob
import os
import sys
import time
from multiprocessing.connection import Client

import numpy as np
from PIL import Image


def read(path):
    with open(path, "rb") as file:
        return file.read()


def decode(path):
    with Image.open(path) as image:
        return np.asarray(image)


if __name__ == "__main__":
    os.makedirs("out", exist_ok=True)  # so that the guard has changes to keep track of
    with open("out/log.txt", "w"), Client(("127.0.0.1", int(sys.argv[1]))) as benchmark:
        folders = {name: sorted(glob.glob(f"{name}/*/*.jpg")) for name in ("many", "few")}
        while True:
            folder, work, start, count = benchmark.recv()
            paths, work = folders[folder], globals()[work]
            chosen = [paths[(start + number) % len(paths)] for number in range(count)]
            began = time.perf_counter()
            for path in chosen:
                work(path)
            benchmark.send(time.perf_counter() - began)
