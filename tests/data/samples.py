"""Small data sets in which every image tells its own number."""

import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image


def numbered(count, start=0, side=8):
    """Flat colours: red and green spell the number."""
    values = np.arange(start, start + count)
    colours = np.stack([values % 256, values // 256, np.full(count, 200)], -1).astype(np.uint8)
    return np.tile(colours[:, None, None], (1, side, side, 1))


def numbers(images):
    """Reads `numbered` back, from an array or a split."""
    images = images if isinstance(images, np.ndarray) else images.images(np.arange(len(images)))
    return (images[:, 0, 0, :2].astype(int) @ [1, 256]).tolist()


def named(data, part):
    """The class of each numbered image in one part of a data set."""
    return {number: data.classes[label] for number, label in zip(numbers(part), part.labels, strict=True)}


def arrays(train=60, test=12, classes=3):
    """Image i has class i mod `classes`, if `train` is a multiple of it."""
    return {
        "x_train": numbered(train),
        "y_train": np.arange(train) % classes,
        "x_test": numbered(test, train),
        "y_test": np.arange(test) % classes,
    }


def noise(*shape, seed=0):
    return np.random.RandomState(seed).randint(0, 256, shape).astype(np.uint8)


def write_image(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)


def write_classes(root, counts, start=0):
    """Numbered PNGs in class folders. Returns the class of each number."""
    classes = dict(enumerate((name for name, count in counts.items() for _ in range(count)), start))
    for number, name in classes.items():
        write_image(root / name / f"{number:04}.png", numbered(1, number)[0])
    return classes


def run_python(*arguments):
    """The output of a new interpreter started in the repository's root."""
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, *arguments], cwd=root, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
