"""Resume a run from its newest checkpoint, on whatever devices there are now.

examples:
  abreast resume runs/photos
  abreast resume runs/photos --epochs 40     # also extends a finished run
  abreast resume runs/photos --no-fine-tune  # finish with the best model so far
  abreast resume runs/photos --data /mnt/photos
"""

import argparse

from abreast.cli import multi_node
from abreast.cli.flags import Parser, given
from abreast.config.recipe import RECIPE_SETTINGS
from abreast.config.time_limit import TIME_SETTINGS
from abreast.config.train_config import TRAIN_SETTINGS, TrainConfig


def add_flags(parser: Parser) -> None:
    parser.usage = "abreast resume RUN [flags]"
    parser.everyday = ("run", "epochs", "steps", "time", "data", "accept_changed_data", "devices", "json")
    parser.add_run_folder()
    parser.add_settings("data, if it has moved", RECIPE_SETTINGS, ("data", "val", "image_root"))
    parser.add_settings("a new length for the whole run", RECIPE_SETTINGS, ("steps", "epochs"))
    parser.add_argument(
        "--no-fine-tune",
        dest="fine_tune",
        action="store_const",
        const=False,
        help="skip fine-tuning, or end it if it has begun, and keep the weights that did best",
    )
    parser.add_settings("time limit", TIME_SETTINGS)
    multi_node.add_flags(parser)


def run(values: argparse.Namespace) -> None:
    config = TrainConfig.of(given(values, TRAIN_SETTINGS))  # first, since --time counts from here
    from abreast.launcher.training import resume

    multi_node.run(
        values,
        lambda emit, node: resume(
            config, values.run, emit, node=node, accept_changed_data=values.accept_changed_data
        ),
    )
