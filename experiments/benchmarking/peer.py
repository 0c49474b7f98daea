"""The trainer's step in PyTorch, for `experiments.speed` to race against. It imports nothing of JAX.

It takes every saving that ours does: the attack asks for no weight gradients, AWP's direction is g_adv, what the
coefficients do not need is left out, and nothing waits for the device.
"""

import math
from typing import Any, NamedTuple

import torch
from torch.func import functional_call
from torch.nn import functional as F

from exgrad_jax.models.exported.model import load
from exgrad_jax.runs.defaults import usual
from experiments.benchmarking import peer_networks

Tensors = list[torch.Tensor]
Source = str | tuple[str, int, int]  # an exported model's file, or the arguments of `peer_networks.build`

EPSILON = 8 / 255


class Form(NamedTuple):
    """How the step is run. None of this changes its mathematics."""

    channels_last: bool = False
    compiled: bool = False  # by torch.compile, and on a GPU replayed as one CUDA graph
    attack_chunk: int | None = None  # images attacked at a time, to stay in a CPU's cache


class Network:
    """A model as a function of its weights. All steps of one form share it, and so its compiled programs."""

    def __init__(self, source: Source, form: Form, device: str) -> None:
        self.form, self.device = form, device
        self.layout = torch.channels_last if form.channels_last else torch.contiguous_format
        module = load(source) if isinstance(source, str) else peer_networks.build(*source)
        self.module = module.requires_grad_(False).to(device, memory_format=self.layout)  # type: ignore
        self.names = [name for name, _ in self.module.named_parameters()]
        self._forward = torch.compile(self._logits, dynamic=False) if form.compiled else self._logits

    def __call__(
        self, params: Tensors, statistics: dict, images: torch.Tensor, train: bool, half: bool
    ) -> torch.Tensor:
        self.module.train(train)
        with torch.autocast(self.device, torch.bfloat16, enabled=half, cache_enabled=False):
            return self._forward(params, statistics, images).float()

    def _logits(self, params: Tensors, statistics: dict, images: torch.Tensor) -> torch.Tensor:
        return functional_call(self.module, dict(zip(self.names, params, strict=True)) | statistics, images)


class Trainer:
    """PGD-AT, AWP or ExGrad under L-infinity at `EPSILON`, with SGD at a constant rate."""

    def __init__(self, network: Network, config: Any) -> None:
        config = config.updated(
            **{name: value for name, value in usual(vars(config)).items() if vars(config)[name] is None}
        )
        self.network, self.config = network, config
        self.params = [weight.clone() for weight in network.module.parameters()]
        self.statistics = {name: buffer.clone() for name, buffer in network.module.named_buffers()}
        self.beta = torch.zeros(3, device=network.device)
        # The passes that must not advance the running statistics advance these instead.
        self._spare = {name: buffer.clone() for name, buffer in self.statistics.items()}
        self._half = config.precision == "bfloat16"
        self._optimizer = torch.optim.SGD(
            self.params, config.learning_rate, config.momentum, weight_decay=config.weight_decay, fused=True
        )

    def step(self, pixels: torch.Tensor, labels: torch.Tensor, noise: torch.Tensor | None = None) -> None:
        """`pixels` are NHWC bytes. `noise`, NCHW in [-1, 1], fixes the attack's start."""
        config = self.config
        images = (pixels.permute(0, 3, 1, 2) / 255).contiguous(memory_format=self.network.layout)
        adversarial = self.attack(images, labels, 2 * torch.rand_like(images) - 1 if noise is None else noise)

        adjoint = config.method == "exgrad" and (config.response == "adjoint" or self._half)
        weights, logits = self._forward(self.params, self.statistics, adversarial)
        update = g_adv = list(torch.autograd.grad(F.cross_entropy(logits, labels), weights, retain_graph=adjoint))
        if adjoint:
            scaled = _margins(logits, labels) / _scales(logits.detach())
            h = list(torch.autograd.grad((torch.sigmoid(-scaled.detach()) * scaled).mean(), weights))
        if config.method != "pgd-at":
            update = g_awp = self._gradient(self._perturbed(g_adv), adversarial, labels)
        if config.method == "exgrad":
            candidates = [self._gradient(self.params, images, labels), g_adv, g_awp]
            if adjoint:
                self.beta.copy_(self._on_rim(-torch.stack([_flat(g) for g in candidates]) @ _flat(h)))
            else:
                self.beta.copy_(self._solve(*self._probe(candidates, adversarial, labels)))
            parts = [torch._foreach_mul(g, self.beta[i]) for i, g in enumerate(candidates)]
            update = list(torch._foreach_add(torch._foreach_add(parts[0], parts[1]), parts[2]))
        for weight, gradient in zip(self.params, update, strict=True):
            # The fused optimizer reads a gradient in its weight's memory order.
            weight.grad = torch.empty_like(weight).copy_(gradient)
        self._optimizer.step()
        self._optimizer.zero_grad()

    def attack(self, images: torch.Tensor, labels: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
        chunks = (part.split(self.network.form.attack_chunk or len(images)) for part in (images, labels, noise))
        return torch.cat(list(map(self._attack_chunk, *chunks)))

    def _attack_chunk(self, images: torch.Tensor, labels: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
        steps = self.config.attack_steps
        low, high = (images - EPSILON).clamp(min=0), (images + EPSILON).clamp(max=1)
        point = torch.clamp(images + EPSILON * noise, low, high)
        half = self.config.precision != "float32"
        params = [weight.bfloat16() if half and weight.ndim > 1 else weight for weight in self.params]
        for _ in range(steps):
            point.requires_grad_()
            logits = self.network(params, self.statistics, point, False, half)
            (gradient,) = torch.autograd.grad(F.cross_entropy(logits, labels), point)
            point = torch.clamp(point.detach().add(gradient.sign(), alpha=EPSILON * max(0.25, 1.25 / steps)), low, high)
        return point

    def _forward(self, params: Tensors, statistics: dict, images: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
        weights = [weight.detach().requires_grad_() for weight in params]
        return weights, self.network(weights, statistics, images, True, self._half)

    def _gradient(self, params: Tensors, images: torch.Tensor, labels: torch.Tensor) -> Tensors:
        weights, logits = self._forward(params, self._spare, images)
        return list(torch.autograd.grad(F.cross_entropy(logits, labels), weights))

    def _perturbed(self, g_adv: Tensors) -> Tensors:
        sizes, lengths = (torch.stack(torch._foreach_norm(tensors)) for tensors in (self.params, g_adv))
        factors = self.config.gamma * sizes / lengths.clamp(min=1e-30)
        return [w.addcmul(g, f) if w.ndim > 1 else w for w, g, f in zip(self.params, g_adv, factors, strict=True)]

    @torch.no_grad()
    def _probe(self, candidates: list[Tensors], images: torch.Tensor, labels: torch.Tensor) -> Tensors:
        step = max(self.config.kappa * self.config.learning_rate, 1e-4)
        moved = [self.params, *(torch._foreach_add(self.params, g, alpha=-step) for g in candidates)]
        with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
            logits = [self.network(list(params), self._spare, images, True, False) for params in moved]
        unmoved, *others = (_margins(z, labels) / _scales(logits[0]) for z in logits)
        return [torch.stack(others, 1) - unmoved[:, None], unmoved]

    def _solve(self, responses: torch.Tensor, margins: torch.Tensor) -> torch.Tensor:
        """Real responses are small, which puts the optimum on the rim, where the slope points outwards."""
        beta = torch.full_like(self.beta, 1 / 3)
        for _ in range(4):
            beta = self._on_rim(torch.sigmoid(-margins - responses @ beta) @ responses)
        return beta

    def _on_rim(self, slope: torch.Tensor) -> torch.Tensor:
        return 1 / 3 + math.sqrt(self.config.radius**2 - 1 / 3) * F.normalize(slope - slope.mean(), dim=0, eps=1e-30)


def _margins(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return logits.gather(1, labels[:, None])[:, 0] - logits.scatter(1, labels[:, None], -math.inf).amax(1)


def _scales(logits: torch.Tensor) -> torch.Tensor:
    return logits.std(1) + 1e-6


def _flat(tensors: Tensors) -> torch.Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])
