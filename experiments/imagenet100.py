"""The paper's recipe on 100 classes of ImageNet: python -m experiments.imagenet100 --data=FOLDER --radius=1.0

The paper does not publish its classes, image size, stem or step size; docs/experiments.md gives the choices made here.
"""

import dataclasses

from exgrad_jax.commands.train import main
from experiments import cifar10

PRESET = dataclasses.replace(
    cifar10.PRESET,
    data="imagenet",  # a folder with train/ and val/
    class_count=100,
    image_size=224,
    augment="resized-crop,flip",
    epsilon=4 / 255,
    attack_steps=2,
    eval_attack_steps=10,
)

if __name__ == "__main__":
    main(preset=PRESET)
