"""Images a second per core from a folder of JPEGs, beside PyTorch's DataLoader, and memory as the folder grows.

    python -m experiments.loading [--files=1024 --batches=16 --repeats=5 --workers=1]

Both sides decode with Pillow, take a random resized crop to 224 pixels and make uint8 batches of 64. Every
measurement has a new process, and the two sides take turns. It takes two minutes and needs `make peers`.
"""

import argparse
import contextlib
import math
import multiprocessing
import random
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from PIL import Image

from exgrad_jax.data.sources import load_dataset
from exgrad_jax.data.stream import stream_batches
from experiments.benchmarking.pytorch import find as find_pytorch

SIDE, BATCH, CLASSES = 224, 64, 8
SIZES = ((500, 375), (500, 333), (375, 500), (500, 375))  # ImageNet's usual sizes, at about its 110 kB a file.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for flag, default in {"files": 1024, "batches": 16, "repeats": 5, "workers": 1}.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        small, large = (write_folder(Path(scratch, str(times)), times * options.files) for times in (1, 10))
        runs: dict[str, list[tuple[float, float, float]]] = {"exgrad": [], "pytorch": []}
        for _ in range(options.repeats):
            for loader, results in runs.items():
                results.append(in_new_process(loader, small, options.batches, options.workers))
        print(f"{'':8}  images a CPU second (range)  images a second with --workers={options.workers}")
        medians = {loader: statistics.median(run[0] for run in results) for loader, results in runs.items()}
        for loader, results in runs.items():
            per_core, wall, _ = zip(*results, strict=True)
            spread = f"{medians[loader]:.0f} ({min(per_core):.0f} to {max(per_core):.0f})"
            print(f"{loader:8}  {spread:27}  {statistics.median(wall):.0f}")
        print(f"Per core, exgrad is {medians['exgrad'] / medians['pytorch']:.2f} times as fast.")
        for folder, files in ((small, options.files), (large, 10 * options.files)):
            peak = in_new_process("exgrad", folder, files // BATCH, options.workers)[2]
            print(f"Peak memory over an epoch of {files:,} files: {peak:.0f} MiB")


def write_folder(root: Path, count: int) -> Path:
    """Noise at several scales, which compresses like a photograph. Beyond the first 64, the files are hard links."""
    generator, paths = np.random.default_rng(0), [root / f"{i % CLASSES}/{i}.JPEG" for i in range(count)]
    for index, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        if index >= 64:
            path.hardlink_to(paths[index % 64])
            continue
        width, height = SIZES[index % len(SIZES)]
        pixels = np.zeros((height, width, 3))
        for grain, weight in ((64, 0.4), (16, 0.25), (4, 0.2), (1, 0.15)):
            noise = Image.fromarray(generator.integers(0, 256, (height // grain, width // grain, 3), np.uint8))
            pixels += weight * np.asarray(noise.resize((width, height)))
        Image.fromarray(pixels.astype(np.uint8)).save(path, quality=94)
    return root


def in_new_process(*arguments: Any) -> tuple[float, float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, *arguments).result()


def measure(loader: str, folder: Path, batches: int, workers: int) -> tuple[float, float, float]:
    """Images a CPU second, workers included; images a second; and this process's peak memory in MiB."""
    with (ours if loader == "exgrad" else pytorch)(folder, workers) as stream:
        for _ in range(2 * workers + 2):
            next(stream)
        cpu, wall = cpu_seconds(), time.perf_counter()
        images = sum(len(next(stream)[0]) for _ in range(batches))
        cpu, wall = cpu_seconds() - cpu, time.perf_counter() - wall
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return images / cpu, images / wall, peak


def cpu_seconds() -> float:
    return time.process_time() + sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(recursive=True))


def ours(folder: Path, workers: int) -> contextlib.AbstractContextManager[Iterator[Any]]:
    train = load_dataset(folder, image_size=SIDE).train
    return stream_batches(train, batch_size=BATCH, seed=0, first_step=0, resized_crop=True, workers=workers)


@contextlib.contextmanager
def pytorch(folder: Path, workers: int) -> Iterator[Iterator[Any]]:
    find_pytorch()
    from torch.utils.data import DataLoader, RandomSampler

    files: Any = PillowFolder(folder)
    sampler = RandomSampler(files, replacement=True, num_samples=10**9)
    yield iter(DataLoader(files, BATCH, sampler=sampler, num_workers=workers))


class PillowFolder:
    """The steps of torchvision's ImageFolder and RandomResizedCrop, without their wrappers or floats."""

    def __init__(self, folder: Path) -> None:
        self.paths = sorted(folder.glob("*/*.JPEG"))

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        image = Image.open(self.paths[index]).convert("RGB")
        for _ in range(10):
            area, aspect = image.width * image.height * random.uniform(0.08, 1), (4 / 3) ** random.uniform(-1, 1)
            width, height = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
            if width <= image.width and height <= image.height:
                left, top = random.randint(0, image.width - width), random.randint(0, image.height - height)
                image = image.crop((left, top, left + width, top + height))
                break
        return np.array(image.resize((SIDE, SIDE), Image.Resampling.BILINEAR)), int(self.paths[index].parent.name)


if __name__ == "__main__":
    main()
