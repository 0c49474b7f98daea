"""The paper's recipe on CIFAR-10: python -m experiments.cifar10 --radius=1.0"""

from exgrad_jax.commands.train import main
from exgrad_jax.runs.config import Config

PRESET = Config(data="cifar10", model="wrn-28-4", epochs=200, augment="crop,flip")

if __name__ == "__main__":
    main(preset=PRESET)
