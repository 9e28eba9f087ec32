"""Early stopping for the stage that fine-tunes all layers, after a head has been trained."""

import math

import torch

from abreast.config.recipe import Recipe
from abreast.config.wording import count
from abreast.distributed.params import ReplicatedParams
from abreast.engine.evaluation import EarlyStopping
from abreast.models.weights import Tensors
from abreast.runs.events import Metrics
from abreast.tasks.fine_tuning import has_stalled, metric_text, passes_trial


class FineTuningTrial(EarlyStopping):
    """Also stops where there is no gain. Its first validation is of the head, which may stay the best."""

    def __init__(self, recipe: Recipe, params: ReplicatedParams) -> None:
        super().__init__(recipe, params)
        self._head_value = torch.tensor(math.nan, dtype=torch.float64)

    def state(self) -> Tensors:
        return super().state() | {"head_metric": self._head_value}

    @property
    def should_stop(self) -> bool:
        return super().should_stop or self._has_failed

    def update(self, step: int, metrics: Metrics | None) -> bool:
        if metrics and step == self.recipe.first_step:
            self._head_value.fill_(metrics[self._metric])
        return super().update(step, metrics)

    def result_text(self, step: int, best_step: int) -> str:
        recipe = self.recipe
        head, best = metric_text(recipe, float(self._head_value)), metric_text(recipe, self.best_value)
        if best_step == recipe.first_step:
            result = f"No step did better than the head alone ({head}), so that is the model."
        else:
            result = (
                f"The head alone had {head}. The model is that of step {best_step:,}, which did best in "
                f"validation, with {best}."
            )
        if not (self._has_failed and step < recipe.steps):
            return f"Fine-tuning has ended. {result}"
        return (
            f"Fine-tuning makes too little gain after {count(step - recipe.first_step, 'step')}, and stops. "
            f"{result} `abreast resume` with --steps {recipe.steps} would go on regardless."
        )

    @property
    def _has_failed(self) -> bool:
        recipe, head = self.recipe, float(self._head_value)
        is_over = recipe.fine_tuning.trial_steps and self.has_validated(recipe.trial_end)
        if not is_over or math.isnan(head):
            return False
        is_stalled = has_stalled(recipe, int(self._best_step), int(self._validated_step))
        return is_stalled or not passes_trial(recipe, head, self.best_value)
