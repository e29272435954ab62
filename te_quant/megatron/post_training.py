"""`te-quant quantize` through Megatron: the model is spread over ranks, with no optimizer and no gradient buffers."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.transformer.module import Float16Module
from torch import Tensor

from te_quant.calibration import calibrate_model
from te_quant.calibration.procedure import Progress
from te_quant.collectives import spanning, together
from te_quant.errors import QuantizationError
from te_quant.export import require_free, write_export
from te_quant.export.folder import require_outside
from te_quant.huggingface.samples import batch_size, require_room
from te_quant.megatron.blueprint import Blueprint
from te_quant.megatron.gpt import Layout, build_like
from te_quant.megatron.loading import Pretrained, load_hf
from te_quant.megatron.runtime import Runtime
from te_quant.megatron.serving import megatron_source
from te_quant.megatron.steps import run_batch
from te_quant.megatron.trainer import check_export, check_layout
from te_quant.methods import Method
from te_quant.preparation import attach
from te_quant.recipe import Recipe
from te_quant.reporting import LayerReport, Report, build_report


def quantize_in_megatron(
    runtime: Runtime,
    layout: Layout,
    location: str,
    recipe: Recipe,
    output: Path,
    samples: Tensor | None,
    method: Method,
    format: str,
    progress: Progress,
) -> Report:
    """Every rank calls it with the same samples, and gets the report of all pipeline stages and all experts."""
    blueprint = Pretrained(location).blueprint
    assert blueprint.folder is not None
    check_layout(blueprint, layout.tp if samples is None else samples.shape[1], layout)
    with together(spanning(dist.group.WORLD)):
        require_outside(output, blueprint.folder)
        require_free(output)
    sizes = layout.activate(seed=0)
    forward_loop = None if samples is None else _forward_loop(blueprint, samples, runtime.device)
    dtype = getattr(torch, blueprint.config.get("dtype") or blueprint.config.get("torch_dtype") or "float32")
    settings = {"params_dtype": dtype, "gradient_accumulation_fusion": False, "perform_initialization": False}
    chunks = build_like(runtime, blueprint, **settings, **sizes)
    model: list[Any] = [chunk if dtype == torch.float32 else Float16Module(chunk.config, chunk) for chunk in chunks]
    attach(model, recipe)
    check_export(model, format)
    load_hf(model, location)
    calibrate_model(model, forward_loop, method, progress=progress)
    write_export(megatron_source(model), output, format)
    rows = list(build_report(model))
    if layout.ep > 1:
        shares = zip(*_gathered(rows, parallel_state.get_expert_model_parallel_group()), strict=True)
        rows = [row for same in shares for row in (_by_rank(same) if ".experts." in same[0].name else same[:1])]
    return Report([row for rows in _gathered(rows, parallel_state.get_pipeline_model_parallel_group()) for row in rows])


def _gathered(rows: list[LayerReport], group: dist.ProcessGroup) -> list[list[LayerReport]]:
    found: list[Any] = [None] * group.size()
    dist.all_gather_object(found, rows, group)
    return found


def _by_rank(rows: Sequence[LayerReport]) -> list[LayerReport]:
    return [replace(row, name=f"{row.name} (EP rank {rank})") for rank, row in enumerate(rows)]


def _forward_loop(blueprint: Blueprint, samples: Tensor, device: torch.device) -> Any:
    require_room(blueprint.folder, samples, samples.shape[1], blueprint.positions, blueprint.vocabulary)
    share, odd = divmod(len(samples), replicas := parallel_state.get_data_parallel_world_size())
    if odd:
        raise QuantizationError(f"--samples must be a multiple of the {replicas} data-parallel ranks.")
    size = max(size for size in range(1, batch_size(samples, device) + 1) if share % size == 0)
    tokens = torch.nn.functional.pad(samples, (0, 1))  # the last one is only a label
    return lambda model: run_batch(model, tokens, size)
