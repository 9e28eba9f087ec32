"""What is known about a model before it is trained. Plain data, so that the launcher can plan with it."""

from dataclasses import dataclass

from abreast.recipe import Choices, Size


@dataclass(frozen=True)
class ModelSpec:
    """Enough to build a model."""

    name: str
    classes: int
    image_size: Size | None  # None is the model's own
    pretrained: bool = False
    freeze: str = ""


@dataclass(frozen=True)
class ModelFacts:
    customs: Choices  # its own preprocessing, and other settings that it is known to want
    has_weights: bool
    parameter_bytes: int
    activation_bytes: int  # that one image keeps for the backward pass, in fp32
    live_norm: bool  # some batch norm normalises by the slice's own statistics
    needs_pairs: bool  # and one of those sees a single value of each image
    takes_channels_last: bool  # a model that calls `view` on a feature map does not
    suits_winograd: bool = False
    trained_bytes: int = 0
    operations: int = 0  # of one image in one step, counting convolutions and linear layers
