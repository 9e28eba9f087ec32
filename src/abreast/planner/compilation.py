"""Which parts of a model `torch.compile` gets, and what it is expected to cost and to gain."""

from collections.abc import Iterable

from abreast.config.plan import Plan
from abreast.config.recipe import Recipe, growing_sizes
from abreast.models.facts import Block, ModelFacts
from abreast.planner.cost_model import LAST_BUCKET_BYTES

MIN_FLOPS_SHARE = 0.9  # of the model's, that the blocks must cover
MAX_DISTINCT_SHARE = 2 / 3  # of the model's layers. With more, compiling by block saves too little time

# Guesses, which decide whether the compiler gets a trial.
LIKELY_GAIN = {"cuda": 1.3, "cpu": 1.05}  # a CPU spends its time in matmuls, which the compiler leaves alone
START_SECONDS = 20.0
LAYER_SECONDS = 0.4
TYPICAL_LAYERS = 100  # for a model that could not be profiled, such as a scripted one
WARM_SHARE = 0.25  # of its first time, that compiling takes once torch has cached the code


def blocks_to_compile(model: ModelFacts, exchange: str) -> tuple[tuple[str, ...], ...]:
    """Returns the blocks to compile separately, or none if the whole model is better compiled as one.

    Layers outside the blocks then run eagerly. That is worth it where blocks repeat, or where the all-reduce
    has buckets to send during the backward pass.
    """
    if model.fixed_shape_modules:
        return tuple((name,) for name in model.fixed_shape_modules)
    blocks = [block for block in model.memory.blocks if block.layers > 1 and block.flops]
    if len(blocks) < 2 or sum(block.flops for block in blocks) < MIN_FLOPS_SHARE * model.flops:
        return ()
    repeats = _distinct_layers(blocks) <= MAX_DISTINCT_SHARE * _layers(model)
    has_buckets = exchange == "all-reduce" and model.trained_bytes > LAST_BUCKET_BYTES
    return tuple(block.modules for block in blocks) if repeats or has_buckets else ()


def compile_seconds(plan: Plan, recipe: Recipe, model: ModelFacts) -> float:
    """Estimates how long the compiler takes for one shape of input, with nothing cached."""
    layers = _layers(model)
    if recipe.model.freeze == "backbone":  # it is compiled whole, and has no backward pass
        layers //= 3
    elif plan.compiled_blocks and not model.fixed_shape_modules:
        layers = _distinct_layers(b for b in model.memory.blocks if b.modules in plan.compiled_blocks)
    return START_SECONDS + LAYER_SECONDS * layers


def input_shapes(recipe: Recipe, image_shapes: int = 1) -> int:
    """Returns how many shapes a run's slices have. Each is compiled anew.

    `image_shapes` is above 1 where images keep their aspect ratios.
    """
    image_sizes = len(set(growing_sizes(recipe.image.size))) if recipe.image.progressive else 1
    return image_shapes * image_sizes * len({part.stop - part.start for part in recipe.slices})


def _layers(model: ModelFacts) -> int:
    return sum(block.layers for block in model.memory.blocks) or TYPICAL_LAYERS


def _distinct_layers(blocks: Iterable[Block]) -> int:
    """Counts each kind of block once. Those of the same size and work are taken to be of one kind."""
    return sum({(b.layers, b.parameter_bytes, b.flops): b.layers for b in blocks}.values())
