"""Quantization-aware training from Megatron-LM's or Megatron-Bridge's own training script."""

import argparse
import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from te_quant.calibration import METHODS, ForwardLoop
from te_quant.errors import QuantizationError, require_one_of
from te_quant.megatron.checkpoint import attach_with_checkpointing, loading_from, read_recipe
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
    for name, meaning in (
        ("only", "Quantize only the layers that match."),
        ("skip", "Leave the layers that match alone."),
        ("include", "Also quantize these embeddings, routers or output layers."),
    ):
        group.add_argument(f"--quant-{name}", nargs="+", metavar="PATTERN", help=meaning)
    group.add_argument("--quant-method", choices=list(METHODS), default="max", help="The calibration method.")
    group.add_argument("--quant-calibration-steps", type=int, default=8, help="Global batches to calibrate on.")
    return parser


class QuantizationHook:
    """Prepares the model before it is wrapped, calibrates or resumes, and reuses weights within each step.

    Its `on_*` methods are the callbacks that Megatron-LM and Megatron-Bridge share.

    Args:
        recipe: None takes the checkpoint's, and trains unquantized if it has none.
        forward_loop: runs the list of wrapped chunks on calibration data.
        checkpoint: returns the folder of the saved step that the job is about to load, if any.
    """

    def __init__(
        self,
        recipe: Recipe | str | None,
        forward_loop: ForwardLoop | None = None,
        checkpoint: Callable[[], str | os.PathLike[str] | None] = lambda: None,
        method: str = "max",
    ) -> None:
        require_one_of("calibration method", method, METHODS)
        self.recipe = None if recipe is None else Recipe.of(recipe)
        self.forward_loop, self.checkpoint, self.method = forward_loop, checkpoint, method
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
            METHODS[self.method](context.model, self.forward_loop)
            self._has_scales = True

    on_train_start = on_data_init_start

    def on_train_step_start(self, context: Any) -> None:
        self._reusing.close()
        if self.recipe is not None:
            self._reusing.enter_context(reuse_weights(context.model))

    def on_train_step_end(self, context: Any) -> None:
        self._reusing.close()

    on_eval_start = on_test_start = on_train_step_start
    on_eval_end = on_test_end = on_train_end = on_train_step_end


def training_callbacks(
    args: argparse.Namespace, config: Any, forward_step: Callable[..., Any], datasets_provider: Callable[..., Any]
) -> list[QuantizationHook]:
    """Hook into a Megatron-LM job. Pass the result as `callbacks` to `megatron.training.pretrain`."""
    options = {name: getattr(args, f"quant_{name}") for name in ("group_size", "kv_cache", "only", "skip", "include")}
    options = {name: value for name, value in options.items() if value is not None}
    if args.te_quant_recipe is None and options:
        raise QuantizationError(f"--quant-{next(iter(options)).replace('_', '-')} needs --quant-recipe.")
    if args.quant_calibration_steps < 1:
        raise QuantizationError("--quant-calibration-steps must be at least 1.")
    recipe = args.te_quant_recipe and Recipe.from_argument(args.te_quant_recipe, **options)
    if recipe and config.checkpoint.ckpt_format != "torch_dist":
        raise QuantizationError("the recipe and the scales are saved with --ckpt-format torch_dist only.")
    forward_loop = partial(_run_training_data, config, forward_step, datasets_provider, args.quant_calibration_steps)
    hook = QuantizationHook(recipe, forward_loop, partial(_checkpoint_to_load, config), args.quant_method)
    config.model.pre_wrap_hooks.append(hook.pre_wrap)
    return [hook]


def _checkpoint_to_load(config: Any) -> str | None:
    """Ask Megatron, which weighs --load, --pretrained-checkpoint, --ckpt-step and non-persistent checkpoints."""
    from megatron.training import checkpointing

    if config.checkpoint.load is None and config.checkpoint.pretrained_checkpoint is None:
        return None
    folder, _ = checkpointing.resolve_checkpoint_load_dir(config.checkpoint, load_dir=config.checkpoint.load)
    _, path, _, kind = checkpointing._load_base_checkpoint(folder, rank0=True)
    return path if kind == checkpointing.CheckpointType.GLOBAL else None


def _run_training_data(
    config: Any, forward_step: Callable[..., Any], datasets_provider: Callable[..., Any], steps: int, model: list[Any]
) -> None:
    """Run the batches that training will start with, from iterators of our own, so that it misses none."""
    from megatron.core.num_microbatches_calculator import get_num_microbatches
    from megatron.core.pipeline_parallel import get_forward_backward_func
    from megatron.training import get_args, get_train_state
    from megatron.training.training import build_train_valid_test_data_iterators

    iterators = []
    for stage in range(len(model)):
        provider = datasets_provider
        if len(model) > 1:
            provider = partial(provider, vp_stage=stage)
            vars(provider)["is_distributed"] = getattr(datasets_provider, "is_distributed", False)
        iterators.append(build_train_valid_test_data_iterators(provider)[0])
    remaining = (config.train.train_iters or steps) - get_train_state().iteration
    for _ in range(max(min(steps, remaining), 1)):
        get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=iterators if len(model) > 1 else iterators[0],
            model=model,
            num_microbatches=get_num_microbatches(),
            seq_length=get_args().seq_length,
            micro_batch_size=config.train.micro_batch_size,
            forward_only=True,
        )
