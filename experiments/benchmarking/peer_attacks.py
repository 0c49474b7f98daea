"""The PyTorch side of `experiments.autoattack` and `experiments.translated`."""

import functools
import runpy
from typing import Any

import numpy as np
import pyautoattack
import torch
from pyautoattack.autopgd_base import APGDAttack

from experiments.benchmarking import peer_networks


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


@functools.cache
def _fastest(model: str, side: int, compiled: bool) -> Any:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    module = peer_networks.build(model, side, 10).eval().requires_grad_(False)
    module = module.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return torch.compile(module, dynamic=False) if compiled else module, device


def apgd(model: str, images: np.ndarray, passes: int, batch_size: int, compiled: bool) -> None:
    """That many gradient passes of pyautoattack's APGD on NHWC images."""
    module, device = _fastest(model, images.shape[1], compiled)
    attack = APGDAttack(module, n_iter=passes - 1, norm="Linf", eps=1e-6, device=device)
    for batch in torch.tensor(images, device=device).permute(0, 3, 1, 2).split(batch_size):
        attack.init_hyperparam(batch)
        attack.attack_single_run(batch, torch.zeros(len(batch), dtype=torch.long, device=device))[0].cpu()
