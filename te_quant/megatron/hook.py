"""Quantization-aware training from Megatron-LM's or Megatron-Bridge's own training script."""

import argparse
import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from te_quant.calibration import ForwardLoop, calibrate_model
from te_quant.calibration.moving_average import moving_scales, require_movable
from te_quant.errors import QuantizationError
from te_quant.megatron.checkpoint import attach_with_checkpointing, loading_from, read_recipe
from te_quant.megatron.distillation import distill
from te_quant.megatron.script_job import ScriptJob
from te_quant.methods import METHODS, Method
from te_quant.recipe import PRESETS, Recipe
from te_quant.structure import Model
from te_quant.switching import reuse_weights


def add_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """The `--quant-*` flags. Pass this as Megatron-LM's `extra_args_provider`."""
    group = parser.add_argument_group("te_quant")
    group.add_argument(
        "--quant-recipe",
        dest="te_quant_recipe",  # Megatron copies an argument named quant_recipe into a config field of its own
        metavar="RECIPE",
        help=f"One of {', '.join(PRESETS)}, or a recipe's JSON file. By default, the loaded checkpoint's.",
    )
    group.add_argument("--quant-group-size", type=int, help="The preset's group size.")
    group.add_argument("--quant-kv-cache", choices=["fp8"], help="Quantize attention's keys and values too.")
    group.add_argument("--quant-fp8-gradients", action="store_const", const=True, help="For the fp8 preset.")
    for name, meaning in (
        ("only", "Quantize only the layers that match."),
        ("skip", "Leave the layers that match alone."),
        ("include", "Also quantize these embeddings, routers or output layers."),
    ):
        group.add_argument(f"--quant-{name}", nargs="+", metavar="PATTERN", help=meaning)
    group.add_argument("--quant-method", choices=list(METHODS), default="max", help="The calibration method.")
    group.add_argument("--quant-calibration-steps", type=int, default=8, help="Global batches to calibrate on.")
    group.add_argument(
        "--quant-distill",
        nargs="?",
        const=True,
        metavar="CHECKPOINT",
        help="Train on the predictions of this unquantized checkpoint, by default --pretrained-checkpoint.",
    )
    group.add_argument(
        "--quant-recalibrate-every",
        type=int,
        metavar="N",
        help="Calibrate again every N iterations, and before that whenever their number has doubled.",
    )
    group.add_argument(
        "--quant-moving-average",
        type=float,
        metavar="DECAY",
        help="Calibrated scales follow the activations of each step, with a decay such as 0.9.",
    )
    return parser


class QuantizationHook:
    """Prepares the model before it is wrapped, calibrates or resumes, and reuses weights within each step.

    Its `on_*` methods are the callbacks that Megatron-LM and Megatron-Bridge share.

    Args:
        recipe: None takes the checkpoint's, and trains unquantized if it has none.
        forward_loop: runs the list of wrapped chunks on calibration data.
        checkpoint: returns the folder of the saved step that the job is about to load, if any.
        recalibrate: says before each training step whether to calibrate again first.
        teacher: builds the chunks of a loaded model, whose predictions the training steps then distill.
        moving_average: the decay with which calibrated scales follow the training steps.
    """

    def __init__(
        self,
        recipe: Recipe | str | None,
        forward_loop: ForwardLoop | None = None,
        checkpoint: Callable[[], str | os.PathLike[str] | None] = lambda: None,
        method: Method | str = "max",
        recalibrate: Callable[[], bool] = lambda: False,
        teacher: Callable[[], Model] | None = None,
        moving_average: float | None = None,
    ) -> None:
        self.recipe = None if recipe is None else Recipe.of(recipe)
        self.forward_loop, self.checkpoint, self.method = forward_loop, checkpoint, Method.of(method)
        self.recalibrate, self.build_teacher, self.moving_average = recalibrate, teacher, moving_average
        self._teacher: Model | None = None
        self._prepared = self._has_scales = False
        self._loading, self._step = ExitStack(), ExitStack()

    def pre_wrap(self, model: list[Any]) -> list[Any]:
        path = self.checkpoint()
        stored = None if path is None else read_recipe(path)
        self.recipe, self._prepared, self._has_scales = self.recipe or stored, True, stored is not None
        if self.recipe is None and self.build_teacher is not None:
            raise QuantizationError("there is a teacher, but no recipe, and the checkpoint has none; name a recipe.")
        if self.moving_average is not None:
            require_movable(self.recipe is not None and self.recipe.is_calibrated, self.moving_average)
        if self.recipe is not None:
            attach_with_checkpointing(model, self.recipe)
            if path is not None:
                self._loading.enter_context(loading_from(model, path))
        if self.build_teacher is not None:  # now, because a resumed job has yet to restore its random states
            self._teacher = self.build_teacher()
        return model

    def on_data_init_start(self, context: Any) -> None:
        """The checkpoint has been loaded, and nothing has been trained or evaluated yet."""
        if not self._prepared:
            raise QuantizationError(
                "the model was built without the pre-wrap hook, so it would train unquantized; "
                "build it from the model config, or call pre_wrap on its chunks."
            )
        self._loading.close()
        if self.recipe is not None and not self._has_scales:
            calibrate_model(context.model, self.forward_loop, self.method, getattr(context, "optimizer", None))
            self._has_scales = True

    on_train_start = on_data_init_start

    def on_train_step_start(self, context: Any) -> None:
        if self.recipe is not None and self.recalibrate():
            calibrate_model(context.model, self.forward_loop, self.method.during_training())
        self.on_eval_start(context)
        if self.moving_average is not None:
            self._step.enter_context(moving_scales(context.model, self.moving_average))
        if self._teacher is not None:
            self._step.enter_context(distill(context.model, self._teacher))

    def on_eval_start(self, context: Any) -> None:
        self._step.close()
        if self.recipe is not None:
            self._step.enter_context(reuse_weights(context.model))

    def on_train_step_end(self, context: Any) -> None:
        self._step.close()

    on_test_start = on_eval_start
    on_eval_end = on_test_end = on_train_end = on_train_step_end


def training_callbacks(
    args: argparse.Namespace, config: Any, forward_step: Callable[..., Any], datasets_provider: Callable[..., Any]
) -> list[QuantizationHook]:
    """Hook into a Megatron-LM job. Pass the result as `callbacks` to `megatron.training.pretrain`."""
    names = "group_size", "kv_cache", "fp8_gradients", "only", "skip", "include"
    options = {name: getattr(args, f"quant_{name}") for name in names}
    options = {name: value for name, value in options.items() if value is not None}
    if args.te_quant_recipe is None and options:
        raise QuantizationError(f"--quant-{next(iter(options)).replace('_', '-')} needs --quant-recipe.")
    every = args.quant_recalibrate_every
    if args.quant_calibration_steps < 1 or (every is not None and every < 1):
        raise QuantizationError("--quant-calibration-steps and --quant-recalibrate-every must be at least 1.")
    recipe = args.te_quant_recipe and Recipe.from_argument(args.te_quant_recipe, **options)
    if recipe and config.checkpoint.ckpt_format != "torch_dist":
        raise QuantizationError("the recipe and the scales are saved with --ckpt-format torch_dist only.")
    job = ScriptJob(config, forward_step, datasets_provider, args.quant_calibration_steps, every)
    stays = every is None and args.quant_moving_average is None
    checkpoint = partial(job.checkpoint_to_load, needs_weights=bool(recipe and recipe.is_calibrated and stays))
    teacher = None if args.quant_distill is None else job.teacher(args.quant_distill)
    hook = QuantizationHook(
        recipe,
        job.run_training_data,
        checkpoint,
        args.quant_method,
        job.is_recalibration_due,
        teacher,
        args.quant_moving_average,
    )
    config.model.pre_wrap_hooks.append(hook.pre_wrap)
    return [hook]
