"""What the hook needs to know of a Megatron-LM job: its checkpoints, its iteration and its data."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from te_quant.errors import QuantizationError
from te_quant.megatron.checkpoint import read_recipe
from te_quant.megatron.origin import find_step


@dataclass
class ScriptJob:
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
                "pass --pretrained-checkpoint, or --quant-moving-average 0.9, or a recipe with dynamic scales."
            )
        return path if kind == checkpointing.CheckpointType.GLOBAL else None

    def teacher(self, checkpoint: str | Literal[True]) -> Callable[[], list[Any]]:
        """What builds the model again, without te_quant, and loads this checkpoint or the pretrained one into it."""
        path = self.config.checkpoint.pretrained_checkpoint if checkpoint is True else checkpoint
        if path is None:
            raise QuantizationError("--quant-distill needs the teacher's checkpoint, or a --pretrained-checkpoint.")
        if checkpoint is True and self.config.checkpoint.ckpt_step is not None:
            raise QuantizationError("with --ckpt-step, give --quant-distill the folder of the teacher's own step.")
        if read_recipe(step := find_step(Path(path))) is not None:
            raise QuantizationError(f"{step} is quantized; give --quant-distill the checkpoint from before QAT.")
        return partial(_load_model, self.config.model, step)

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


def _load_model(config: Any, step: Path) -> list[Any]:
    from megatron.core.process_groups_config import ProcessGroupCollection

    from te_quant.megatron import training_state

    config = replace(config, pre_wrap_hooks=[], post_wrap_hooks=[])
    builder, groups = config.get_builder_cls()(config), ProcessGroupCollection.use_mpu_process_groups()
    model = builder.build_distributed_models(groups, wrap_with_ddp=False, data_parallel_random_init=False)
    training_state.load(step, model)
    return model
