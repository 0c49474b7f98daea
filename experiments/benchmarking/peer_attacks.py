"""The PyTorch side of `experiments.autoattack`."""

import runpy
from typing import Any

import numpy as np
import pyautoattack
import torch


def version() -> str:
    return str(torch.__version__)


def load(folder: Any) -> torch.nn.Module:
    """The model that `exgrad export` wrote there."""
    return runpy.run_path(f"{folder}/model.py")["load"]()


def verdicts(
    folder: Any, images: Any, labels: Any, epsilon: float, norm: str, attacks: Any, batch_size: int = 250
) -> np.ndarray:
    """Which NHWC images pyautoattack finds robust."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    # Channels last and no gradients for the weights: the peer at its best.
    model = load(folder).to(device).to(memory_format=torch.channels_last).requires_grad_(False)  # type: ignore
    peer = pyautoattack.AutoAttack(model, norm=norm.capitalize(), eps=epsilon, seed=0, device=device)
    peer.attacks_to_run = list(attacks)
    x, y = torch.tensor(images).permute(0, 3, 1, 2).contiguous(), torch.tensor(labels).long()
    return peer.run_standard_evaluation(x, y, batch_size=batch_size)[1].cpu().numpy() == labels
