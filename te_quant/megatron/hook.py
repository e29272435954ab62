"""Quantization-aware training from Megatron-LM's or Megatron-Bridge's own training script."""

import argparse
import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from te_quant.calibration import ForwardLoop, calibrate_model
from te_quant.errors import QuantizationError
from te_quant.megatron.checkpoint import attach_with_checkpointing, loading_from, read_recipe
from te_quant.methods import METHODS, Max, Method
from te_quant.recipe import PRESETS, Recipe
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
        "--quant-recalibrate-every",
        type=int,
        metavar="N",
        help="Calibrate again every N iterations, and before that whenever their number has doubled.",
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
    """

    def __init__(
        self,
        recipe: Recipe | str | None,
        forward_loop: ForwardLoop | None = None,
        checkpoint: Callable[[], str | os.PathLike[str] | None] = lambda: None,
        method: Method | str = "max",
        recalibrate: Callable[[], bool] = lambda: False,
    ) -> None:
        self.recipe = None if recipe is None else Recipe.of(recipe)
        self.forward_loop, self.checkpoint, self.method = forward_loop, checkpoint, Method.of(method)
        self.recalibrate = recalibrate
        self._prepared = self._has_scales = False
        self._loading, self._reusing = ExitStack(), ExitStack()

    def pre_wrap(self, model: list[Any]) -> list[Any]:
        path = self.checkpoint()
        stored = None if path is None else read_recipe(path)
        self.recipe, self._prepared, self._has_scales = self.recipe or stored, True, stored is not None
        if self.recipe is not None:
            attach_with_checkpointing(model, self.recipe)
            if path is not None:
                self._loading.enter_context(loading_from(model, path))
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
            calibrate_model(context.model, self.forward_loop, Max() if self.method.changes_weights else self.method)
        self.on_eval_start(context)

    def on_eval_start(self, context: Any) -> None:
        self._reusing.close()
        if self.recipe is not None:
            self._reusing.enter_context(reuse_weights(context.model))

    def on_train_step_end(self, context: Any) -> None:
        self._reusing.close()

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
    job = _Job(config, forward_step, datasets_provider, args.quant_calibration_steps, every)
    checkpoint = partial(job.checkpoint_to_load, needs_weights=bool(recipe and recipe.is_calibrated and not every))
    hook = QuantizationHook(recipe, job.run_training_data, checkpoint, args.quant_method, job.is_recalibration_due)
    config.model.pre_wrap_hooks.append(hook.pre_wrap)
    return [hook]


@dataclass
class _Job:
    """What the hook needs to know of a Megatron-LM job."""

    config: Any
    forward_step: Callable[..., Any]
    datasets_provider: Callable[..., Any]
    calibration_steps: int
    recalibrate_every: int | None
    datasets: dict[int, Any] = field(default_factory=dict)

    def checkpoint_to_load(self, needs_weights: bool) -> str | None:
        """Ask Megatron, which weighs --load, --pretrained-checkpoint, --ckpt-step and non-persistent checkpoints."""
        from megatron.training import checkpointing

        settings, path, kind = self.config.checkpoint, None, None
        if settings.non_persistent_ckpt_type == "local":
            raise QuantizationError("te_quant cannot read a recipe from local checkpoints; use global ones.")
        if settings.load is not None or settings.pretrained_checkpoint is not None:
            folder, _ = checkpointing.resolve_checkpoint_load_dir(settings, load_dir=settings.load)
            _, path, _, kind = checkpointing._load_base_checkpoint(folder, rank0=True)
        if kind is None and needs_weights:
            raise QuantizationError(
                "there is no checkpoint to load, and scales calibrated on random weights would soon clip everything; "
                "pass --pretrained-checkpoint, or --quant-recalibrate-every 100, or a recipe with dynamic scales."
            )
        return path if kind == checkpointing.CheckpointType.GLOBAL else None

    def is_recalibration_due(self) -> bool:
        """Activations grow fastest at the start. The iteration alone decides, so a resumed job does the same."""
        from megatron.training import get_train_state

        iteration, every = get_train_state().iteration, self.recalibrate_every
        if not (every and iteration):
            return False
        return iteration % every == 0 if iteration >= every else iteration.bit_count() == 1

    def run_training_data(self, model: list[Any]) -> None:
        """Run the batches that training will take next, from iterators of our own, so that it misses none.

        A job that only evaluates has no training data, and calibrates on its validation data.
        """
        from megatron.core.num_microbatches_calculator import get_num_microbatches
        from megatron.core.pipeline_parallel import get_forward_backward_func
        from megatron.core.rerun_state_machine import RerunMode, get_rerun_state_machine
        from megatron.training import get_args, get_train_state

        iterators = [self._iterator(stage if len(model) > 1 else None) for stage in range(len(model))]
        remaining = (self.config.train.train_iters or 0) - get_train_state().iteration
        if self.config.validation.skip_train:
            remaining = self.config.validation.eval_iters
        reruns = get_rerun_state_machine()  # a loss function may consult it, which is an error outside a step
        mode = reruns.get_mode()
        reruns.set_mode(RerunMode.DISABLED)
        try:
            for _ in range(max(min(self.calibration_steps, remaining), 1)):
                get_forward_backward_func()(
                    forward_step_func=self.forward_step,
                    data_iterator=iterators if len(model) > 1 else iterators[0],
                    model=model,
                    num_microbatches=get_num_microbatches(),
                    seq_length=get_args().seq_length,
                    micro_batch_size=self.config.train.micro_batch_size,
                    forward_only=True,
                )
        finally:
            reruns.set_mode(mode)

    def _iterator(self, stage: int | None) -> Any:
        from megatron.training.training import build_train_valid_test_data_iterators

        def provider(samples: Any) -> Any:
            if (key := stage or 0) not in self.datasets:
                self.datasets[key] = self.datasets_provider(samples, **({} if stage is None else {"vp_stage": stage}))
            return self.datasets[key]

        vars(provider)["is_distributed"] = getattr(self.datasets_provider, "is_distributed", False)
        training, validation, _ = build_train_valid_test_data_iterators(provider)
        return validation if self.config.validation.skip_train else training
