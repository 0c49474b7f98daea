"""A PyTorch module as a pure function of its weights, which is checked against the module before it is used."""

import contextlib
import copy
import functools
import pickle
import random as python_random
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from exgrad_jax.models.pytorch.capture import TENSORS_ALONE, as_array, capture
from exgrad_jax.models.pytorch.draws import FromKey
from exgrad_jax.models.pytorch.graph import Graph
from exgrad_jax.models.pytorch.pinned import Pinned, pinned_in_pytorch
from exgrad_jax.models.randomness import IF_MEANT, fixed_key

Arrays = dict[str, Any]

_CHECKED_IMAGES = 4
_ROUNDING = 4e-6
_REPEATS = 20  # A coin falls the same way this often once in a million times.
# Beyond ten times what rounding does to PyTorch's own results. Rounding can flip a ReLU, and so move a gradient far.
_TOLERANCES = {"logits": 1e-3, "new statistics": 1e-3, "gradients": 0.05}
_CUSTOM_GRADIENTS = (
    "torch.export drops backward hooks, and the backward method of a torch.autograd.Function. Write such a gradient "
    "with .detach(), which is kept, as in x + (f(x) - x).detach()."
)


class Translation:
    """It works on a copy of `module`. With `moments`, images are normalised by that mean and deviation first.

    A module that is random in evaluation mode is refused, unless `random` is set.

    Attributes:
        params: the weights to train, under their names in the state dict and in PyTorch's layout.
        buffers: the rest of the state: BatchNorm's statistics, and weights that need no gradient.
        frozen: the names of those weights.
    """

    def __init__(
        self,
        module: Any,
        image_shape: tuple[int, ...],
        moments: Any = None,
        checked: bool = True,
        *,
        random: bool = False,
    ) -> None:
        self._module, self._moments, self._checked, self._random = _copied(module), moments, checked, random
        self._shape, self._graphs = image_shape, dict[bool, Graph]()
        state, first_names = self._module.state_dict(keep_vars=True), dict[int, str]()
        # Layers may share a tensor, which then has several names.
        self._names = {
            name: first_names.setdefault(id(one), name) for name, one in state.items() if isinstance(one, torch.Tensor)
        }
        weights = dict(self._module.named_parameters())
        # A module that is frozen as a whole was only made ready for inference.
        trained = {id(one) for one in weights.values() if one.requires_grad} or set(map(id, weights.values()))
        self.params = {name: as_array(state[name]) for key, name in first_names.items() if key in trained}
        self.buffers = {name: as_array(state[name]) for key, name in first_names.items() if key not in trained}
        self.frozen = tuple(name for name in self.buffers if isinstance(state[name], torch.nn.Parameter))

    def __call__(self, weights: tuple[Arrays, Arrays], images: jax.Array, key: jax.Array | None) -> Any:
        """The logits of NHWC images and the new buffers.

        With a `key`, the module is in training mode. Without one, a random module always makes the same draw.
        """
        training, (params, buffers) = key is not None, weights
        graph = self._graph(training)
        draws = FromKey(fixed_key() if key is None else key) if graph.random_node else None
        logits, updates = graph(params | buffers, self._normalised(images), draws)
        return logits, {name: updates.get(name, old) if training else old for name, old in buffers.items()}

    def sample(self, weights: tuple[Arrays, Arrays], images: jax.Array, key: jax.Array) -> jax.Array:
        """The logits of NHWC images in evaluation mode, with whatever the module draws there coming from `key`."""
        params, buffers = weights
        return self._graph(False)(params | buffers, self._normalised(images), FromKey(key))[0]

    def state_dict(self, params: Arrays, buffers: Arrays) -> dict[str, np.ndarray]:
        """What the module's own class loads."""
        own, state = self._module.state_dict(), params | buffers
        return {name: np.asarray(state[first], own[name].numpy().dtype) for name, first in self._names.items()}

    def _normalised(self, images: Any) -> Any:
        if self._moments is None:
            return images
        mean, deviation = np.asarray(self._moments, np.float32)
        return (images - mean) / deviation  # a grey image gains three channels here

    def _graph(self, training: bool) -> Graph:
        """Each mode is captured when it is first needed, so a module that is only evaluated need not train."""
        if training not in self._graphs:
            images = np.random.default_rng(0).random((_CHECKED_IMAGES, *self._shape), np.float32)
            _run(self._in_mode(training), self._normalised(images))  # for a clear error, if it cannot run at all
            if self._checked and not training:
                _check_repeats(self._in_mode(training), self._normalised(images))
            graph = capture(self._in_mode(training), self._normalised(images).shape[1:], self._names)
            if not (training or self._random) and (node := graph.random_node):
                raise ValueError(
                    f"{node.origin} is random in evaluation mode, and the standard attacks would overstate such a "
                    f"model's robustness. For dropout, pass training=self.training. {IF_MEANT}"
                )
            if training:
                self._check_training(graph)
            if self._checked:
                # If training draws random numbers, the gradients of the weights are compared in evaluation mode.
                in_training = training and not graph.random_node
                with jax.core.eval_context():
                    self._check(self._graph(False) if training > in_training else graph, images, in_training, training)
            self._graphs[training] = graph
        return self._graphs[training]

    def _check_training(self, graph: Graph) -> None:
        if written := {*self.params} & {*graph.updates}:
            raise ValueError(
                f"The module's forward method changes its parameter {min(written)} in place, which training here "
                "would not keep. Use a changed copy instead, as torch.nn.utils.parametrize does."
            )
        graphs = [graph, *self._graphs.values()]
        if stale := {name for one in graphs for name in one.branched_on} & {*self.params, *graph.updates}:
            raise ValueError(f"Training changes {min(stale)}, whose value the module reads. {TENSORS_ALONE}")

    def _in_mode(self, training: bool) -> torch.nn.Module:
        module = _copied(self._module)
        module.train(training)
        return module

    def _check(self, graph: Graph, images: np.ndarray, training: bool, of_weights: bool) -> None:
        """Compares the logits, the new statistics, and the gradients for the weights or else for the images."""
        images = self._normalised(images)

        def translated(params: Arrays, buffers: Arrays, images: jax.Array) -> dict[str, Any]:
            def score(params: Arrays, images: jax.Array) -> Any:
                logits, updates = graph(params | buffers, images, Pinned())
                return jnp.sum(logits * _direction(logits.shape)), (logits, updates)

            gradients, (logits, updates) = jax.grad(score, 0 if of_weights else 1, has_aux=True)(params, images)
            return {"logits": logits, "new statistics": updates, "gradients": gradients}

        with jax.default_matmul_precision("highest"):
            ours = jax.jit(translated)(self.params, self.buffers, images)
        reference = functools.partial(self._reference, graph, training, of_weights)
        noise = np.random.default_rng(1).standard_normal(images.shape, np.float32)
        theirs, rounded = reference(images), reference(images * (1 + _ROUNDING * noise))
        for name, tolerance in _TOLERANCES.items():
            if not (gap := _gap(ours[name], theirs[name])) <= tolerance + 10 * _gap(rounded[name], theirs[name]):
                advice = _CUSTOM_GRADIENTS if name == "gradients" else "Please report this, with the module's code."
                raise ValueError(
                    f"Translated to JAX, {type(self._module).__name__} gives other {name} than in PyTorch: in "
                    f"{'training' if training else 'evaluation'} mode, they differ by {gap:.2g} of their norm. {advice}"
                )

    def _reference(self, graph: Graph, training: bool, of_weights: bool, images: np.ndarray) -> dict[str, Any]:
        module = self._in_mode(training)
        state = module.state_dict(keep_vars=True)
        weights = {name: state[name].requires_grad_(of_weights) for name in self.params}
        inputs = torch.tensor(images, requires_grad=True)
        with torch.enable_grad():
            with pinned_in_pytorch() if graph.random_node else contextlib.nullcontext():
                logits = _run(module, inputs)
            if not logits.requires_grad:
                raise ValueError(
                    f"{type(module).__name__} has no gradient. Remove torch.no_grad from its forward method."
                )
            logits.backward(torch.tensor(_direction(logits.shape)))

        def gradient(tensor: torch.Tensor) -> np.ndarray:
            return as_array(torch.zeros_like(tensor) if tensor.grad is None else tensor.grad)

        return {
            "logits": as_array(logits),
            "new statistics": {name: as_array(module.state_dict()[name]) for name in graph.updates},
            "gradients": {name: gradient(one) for name, one in weights.items()} if of_weights else gradient(inputs),
        }


def seeded[T](key: jax.Array, build: Callable[[], T]) -> T:
    """`build()` with PyTorch's random numbers seeded from `key`. The caller's own stream is left as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(jax.random.bits(key)))
        return build()


def _copied(module: Any) -> torch.nn.Module:
    """In float32 on the CPU."""
    # The old weight_norm and spectral_norm leave results among a layer's attributes, which deepcopy refuses.
    attributes = (one for layer in module.modules() for one in vars(layer).values())
    results = {id(one): one.detach() for one in attributes if isinstance(one, torch.Tensor) and not one.is_leaf}
    module = copy.deepcopy(module, results).to("cpu", torch.float32)
    for layer in module.modules():
        if isinstance(layer, torch.nn.DataParallel):
            layer.device_ids = []
    return module


def _run(module: torch.nn.Module, images: Any) -> torch.Tensor:
    inputs, name = torch.as_tensor(images).permute(0, 3, 1, 2).contiguous(), type(module).__name__
    try:
        with torch.random.fork_rng(devices=[]):
            logits = module(inputs)
    except Exception as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(
            f"{name} fails in PyTorch on images of shape {tuple(inputs.shape)}: {cause}. It must take NCHW images "
            "alone, of the data's size and channels."
        ) from error
    if not isinstance(logits, torch.Tensor):
        raise ValueError(
            f"In {'training' if module.training else 'evaluation'} mode, {name} returns a {type(logits).__name__}. "
            "Wrap it in a module that returns the logits alone."
        )
    if not logits.isfinite().all():
        raise ValueError(f"{name} gives logits that are not finite in PyTorch. Check its weights.")
    return logits


def _check_repeats(module: torch.nn.Module, images: np.ndarray) -> None:
    """`_run` always starts PyTorch's generator from one state, so logits that change have another source."""

    def generators() -> bytes:
        return pickle.dumps((python_random.getstate(), np.random.get_state()))  # noqa: NPY002

    before, first = generators(), as_array(_run(module, images))
    for _ in range(1 if generators() == before else _REPEATS):
        if _gap(as_array(_run(module, images)), first) > _TOLERANCES["logits"]:
            raise ValueError(
                f"In evaluation mode, {type(module).__name__} gives other logits on each call, and its translation "
                "would always give the first. It must keep no state there, and must draw with torch.rand and the like: "
                "not with Python's random, NumPy or a generator of its own."
            )


def _direction(shape: tuple[int, ...]) -> np.ndarray:
    return np.random.default_rng(2).standard_normal(shape, np.float32)


def _gap(found: Any, expected: Any) -> float:
    """The distance between two trees of arrays, relative to the larger."""
    a, b = (np.concatenate([np.zeros(1), *map(np.ravel, jax.tree.leaves(tree))]) for tree in (found, expected))
    return float(np.linalg.norm(a - b) / max(np.linalg.norm(a), np.linalg.norm(b), 1e-30))
