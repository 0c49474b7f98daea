"""The paper's recipe on CIFAR-100: python -m experiments.cifar100 --radius=1.0"""

import dataclasses

from exgrad_jax.commands.train import main
from experiments import cifar10

PRESET = dataclasses.replace(cifar10.PRESET, data="cifar100")

if __name__ == "__main__":
    main(preset=PRESET)
