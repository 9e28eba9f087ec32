"""The part of a recipe that does things TensorFlow's way. `abreast slim` sets it, and so may any flag."""

import dataclasses
from typing import Any

from abreast import settings as s
from abreast.settings import setting

TF_OPTIMIZERS = ("tf-sgd", "tf-momentum", "tf-rmsprop", "tf-adam", "tf-adagrad", "tf-adadelta", "tf-ftrl")

VGG_SIDES = (256, 512)  # between which its preprocessing resizes an image's short side
# Each of slim's ways, with the mean and the scale that it ends on, for pixels from 0 to 255.
PREPROCESSING = {
    "vgg": ((123.68, 116.78, 103.94), 1.0),
    "inception": ((127.5,) * 3, 127.5),
    "cifarnet": ((128.0,) * 3, 64.0),  # each image is brought to these first
    "lenet": ((128.0,) * 3, 128.0),
}


def rates_in(value: Any) -> list[tuple[int, float]]:
    try:
        pairs = (part.split(":") for part in s.names(value))
        return sorted((s.whole(0)(step), s.not_negative(rate)) for step, rate in pairs)
    except ValueError:
        raise ValueError("steps with the rates from then on, such as 9000:0.01,12000:0.001") from None


def _rates(value: Any) -> str:
    return ",".join(f"{step}:{rate}" for step, rate in rates_in(value))


@dataclasses.dataclass(frozen=True, kw_only=True)
class TfSettings:
    init: str = setting(s.text, "RUN|FILE", "start from an earlier run's model, or from a checkpoint", "")
    init_skip: tuple[str, ...] = setting(s.names, "A,B", "but not the variables that begin so", ())
    init_may_lack: bool = setting(s.switch, "", "leave those that it does not have as they are", False)
    init_averages: bool = setting(s.switch, "", "take its moving averages", False)
    init_step: int = setting(s.whole(0), "N", "go on from this step of it, with its optimizer's state", 0)

    trainable: tuple[str, ...] = setting(
        s.names, "A,B", "train only the variables that match one of these", ()
    )
    frozen_layers_run: bool = setting(
        s.switch, "", "frozen layers keep their dropout and live batch norm", False
    )
    statistics: str = setting(
        s.one_of("mean", "first"), "mean|first", "which slices move batch norm's", "mean"
    )

    preprocessing: str = setting(
        s.one_of("none", *PREPROCESSING),
        "none|" + "|".join(PREPROCESSING),
        "slim's, for all augmentation",
        "none",
    )
    grey: bool = setting(s.switch, "", "with it, the model takes one channel", False)

    epsilon: float = setting(s.not_negative, "E", "of tf-rmsprop, tf-adam and tf-adadelta", 1.0)
    square_decay: float = setting(s.below_one, "RHO", "of their mean of squared gradients", 0.9)
    first_square: float = setting(s.positive, "S", "where the sum of tf-adagrad and tf-ftrl starts", 0.1)
    ftrl_power: float = setting(s.number("a number, 0 or less", lambda x: x <= 0), "P", "of that sum", -0.5)
    ftrl_l1: float = setting(s.not_negative, "W", "tf-ftrl's own L1 penalty", 0.0)
    ftrl_l2: float = setting(s.not_negative, "W", "and its L2 penalty", 0.0)

    end_lr: float = setting(s.not_negative, "RATE", "where the linear schedule ends", 0.0)
    rates: str = setting(_rates, "STEP:RATE,...", "the changes of the manual schedule", "")
    warmup_caps: bool = setting(
        s.switch, "", "the schedule runs from step 0, and warm-up only caps it", False
    )

    @property
    def has_preprocessing(self) -> bool:
        return self.preprocessing != "none"


TF_SETTINGS = s.settings_of(TfSettings)
