"""How much work each evaluation attack may do. Importing this does not import JAX."""

import dataclasses
import numbers


@dataclasses.dataclass(frozen=True)
class Budget:
    """The defaults are those of standard AutoAttack. A figure under any other budget is marked as not standard."""

    apgd_steps: int = 100
    """The steps of each APGD run, in rand and --transfer-from too."""
    apgd_restarts: int = 1
    """The random starts of APGD-CE, and of APGD-T for each target."""
    targets: int = 9
    """How many of the likeliest wrong classes APGD-T, FAB-T and quick's screen aim at."""
    fab_steps: int = 100
    """The steps of FAB-T for each target."""
    square_queries: int = 5000
    """The proposals of Square."""
    eot_samples: int = 20
    """The random passes that each of rand's gradients is the mean of."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not isinstance(value, numbers.Integral) or not 1 <= int(value) <= 10**6:
                raise ValueError(f"--{name.replace('_', '-')}={value} must be a whole number from 1 to a million.")

    @property
    def changes(self) -> dict[str, int]:
        """Where it differs from the standard one."""
        return {name: int(value) for name, value in vars(self).items() if value != getattr(Budget, name)}


STANDARD = Budget()
