"""`--model=timm:NAME`: a network of the timm library, with its weights and the way it expects its images."""

import math
from typing import Any

try:
    import timm
    import torch
except ModuleNotFoundError as error:
    raise ValueError(f"--model=timm:NAME needs PyTorch and timm: pip install 'exgrad_jax[torch]'. {error}.") from error


class Pretrained:
    """`name` is one of timm's own, or begins with hf-hub: or local-dir:, as timm has it."""

    def __init__(self, name: str) -> None:
        self._name = name
        with torch.device("meta"):  # this reads the settings, and makes no weights
            self._settings = self._create(pretrained=False).pretrained_cfg

    @property
    def moments(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        return tuple(self._settings["mean"]), tuple(self._settings["std"])

    def framing(self, side: int | None = None) -> dict[str, Any]:
        """The settings of a `Config` that bring an image file to the network as timm's evaluation does."""
        side = side or self._settings["input_size"][-1]
        resized = math.floor(side / self._settings["crop_pct"])
        resize = (resized, resized) if self._settings.get("crop_mode") == "squash" else (resized,)
        return {"image_size": side, "resize": resize, "interpolation": self._settings["interpolation"]}

    @property
    def class_count(self) -> int:
        return int(self._settings["num_classes"])

    @property
    def class_names(self) -> tuple[str, ...] | None:
        """Those of its logits, if timm knows them. For ImageNet they are WordNet's, such as n01440764."""
        if names := self._settings.get("label_names"):
            return tuple(names)
        subset = timm.data.infer_imagenet_subset(self._settings)
        return tuple(timm.data.ImageNetInfo(subset).label_names()) if subset else None

    def module(self, classes: int, image_shape: tuple[int, ...], with_weights: bool) -> Any:
        """For another number of classes than its own, the last layer is new."""
        if image_shape[2] not in (1, len(self.moments[0])):
            raise ValueError(f"timm:{self._name} takes {len(self.moments[0])} channels or 1, not {image_shape[2]}.")
        return self._create(pretrained=with_weights, **self._options(classes, image_shape))

    def usage(self, classes: int, image_shape: tuple[int, ...]) -> str:
        """How to load weights that were exported."""
        options = self._options(classes, image_shape) | {"checkpoint_path": "model.safetensors"}
        call = ", ".join([repr(self._name), *(f"{name}={value!r}" for name, value in options.items())])
        return f"In that folder: timm.create_model({call}). It takes (images - mean) / std, for {self.moments}."

    def _options(self, classes: int, image_shape: tuple[int, ...]) -> dict[str, Any]:
        # A network of a fixed size has weights for each position, which timm then resamples.
        return {"num_classes": classes} | ({"img_size": image_shape[:2]} if self._settings["fixed_input_size"] else {})

    def _create(self, **options: Any) -> Any:
        try:
            return timm.create_model(self._name, **options)
        except Exception as error:  # the hub's client has errors of its own
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            raise ValueError(
                f"--model=timm:{self._name} cannot be loaded: {cause}. Names are as timm.list_pretrained() gives them, "
                "such as timm:resnet18.a1_in1k."
            ) from error
