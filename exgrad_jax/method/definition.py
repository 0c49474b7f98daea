"""What makes one adversarial training method differ from another: a loss, an attack's loss and three coefficients."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import get_args

import jax

from exgrad_jax.attacks.pgd import Start
from exgrad_jax.method.losses import cross_entropy

Loss = Callable[..., jax.Array]


def adversarial_cross_entropy(adversarial_logits: jax.Array, clean_logits: jax.Array, labels: jax.Array) -> jax.Array:
    return cross_entropy(adversarial_logits, labels)


@dataclasses.dataclass(frozen=True)
class Method:
    """A training method. The defaults are PGD-AT's.

    Attributes:
        name: The method's name in reports.
        loss: From `(adversarial_logits, clean_logits, labels)` to the batch's mean loss. Labels are class numbers, or
            rows of probabilities under label smoothing and CutMix. If it ignores `clean_logits`, none are computed.
        attack_loss: What the training attack maximises, in the same form.
        attack_start: Where the attack starts: "uniform" in the ball, "gaussian" close to the image, or "none".
        coefficients: The weights of the clean, adversarial and weight-perturbed gradients of `loss`. ExGrad solves for
            those that are `None`, and (0, 0, 1) is AWP.
        options: Settings of `Config` that `loss` takes as keywords, with their defaults: `{"trades_lambda": 6.0}`.
    """

    name: str
    loss: Loss = adversarial_cross_entropy
    attack_loss: Loss = adversarial_cross_entropy
    attack_start: Start = "uniform"
    coefficients: tuple[float | None, ...] = (0.0, 1.0, 0.0)
    options: Mapping[str, float] = dataclasses.field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.strip():
            raise ValueError(f"A Method's first argument is its name, such as 'ours', not {self.name!r}.")
        for role in ("loss", "attack_loss"):
            if not callable(getattr(self, role)):
                raise ValueError(f"{role} must be a function of (adversarial_logits, clean_logits, labels).")
        if self.attack_start not in get_args(Start):
            raise ValueError(f"attack_start={self.attack_start!r} must be one of {get_args(Start)}.")
        if len(self.coefficients) != 3:
            raise ValueError(f"coefficients={self.coefficients} must be three numbers or None: (clean, adv, awp).")
        object.__setattr__(self, "coefficients", tuple(c if c is None else float(c) for c in self.coefficients))
