"""How close full-size networks stay to PyTorch when they are translated: python -m tests.peers.fidelity"""

import argparse

import jax
import numpy as np

from experiments.benchmarking import pytorch, timing

NAMES = ("resnet18", "resnet50", "convnext_tiny", "vit_small_patch16_224", "swin_tiny_patch4_window7_224")
NAMES += ("efficientnet_b0", "densenet121", "vgg11_bn", "wide-resnet")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES)
    names = parser.parse_args().names
    pytorch.find()
    import timm
    import torch

    from tests.peers import modules

    parts = ["logits", "input gradient", "weight gradients", "statistics"]
    print(*timing.table(["network", "mode", "compared"], parts), sep="\n")
    for name in names:
        torch.manual_seed(0)
        options = {"drop_path_rate": 0} if "swin" in name else {}
        module = modules.wide_resnet() if name == "wide-resnet" else timm.create_model(name, num_classes=10, **options)
        module, side = modules.disturbed(module), 224 if name.endswith("224") else 64
        images = np.random.default_rng(0).random((2, side, side, 3), np.float32)
        for training in (False, True) if modules.has_batch_norm(module) else (False,):
            rows = {"float32": modules.gaps(module, images, training)}
            if max(rows["float32"].values()) > 1e-4:
                single, double = (modules.in_pytorch(module, images.astype(kind), training) for kind in "fd")
                rows["PyTorch's own, 32 against 64"] = {
                    part: modules.relative(single[part], double[part]) for part in parts
                }
                with jax.enable_x64():
                    rows["float64"] = modules.gaps(module, images.astype(float), training)
            for compared, gaps in rows.items():
                mode = "training" if training else "evaluation"
                print(timing.row([name, mode, compared, *(f"{gaps[part]:.0e}" for part in parts)]), flush=True)


if __name__ == "__main__":
    main()
