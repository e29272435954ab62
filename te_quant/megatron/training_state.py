"""Saving a model with its Adam optimizer, and loading both in any parallel layout."""

import warnings
from pathlib import Path
from typing import Any

import torch
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace
from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject, ShardedBase

from te_quant.errors import QuantizationError
from te_quant.structure import unwrap


def model_state(model: list[Any]) -> dict[str, Any]:
    metadata = {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
    chunks: list[Any] = [unwrap(chunk) for chunk in model]
    return {f"model{index}": chunk.sharded_state_dict(metadata=metadata) for index, chunk in enumerate(chunks)}


def _optimizers(optimizer: Any) -> list[Any]:
    """Expert parallelism adds a second one."""
    return [] if optimizer is None else [part for part in optimizer.chained_optimizers if not part.is_stub_optimizer]


def _state(model: list[Any], optimizer: Any, loading: bool) -> dict[str, Any]:
    """The optimizer's tensors are stored. Its parameter groups differ between layouts, and stay with each rank."""
    state = model_state(model)
    parts = [part.sharded_state_dict(state, is_loading=loading) for part in _optimizers(optimizer)]
    state["optimizer"] = {
        index: dict_list_map_outplace(lambda x: x if isinstance(x, ShardedBase) else LocalNonpersistentObject(x), part)
        for index, part in enumerate(parts)
    }
    return state


def save(path: Path, model: list[Any], optimizer: Any = None) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Megatron uses parts of torch that are deprecated
        dist_checkpointing.save(_state(model, optimizer, loading=False), str(path))


def load(path: Path, model: list[Any], optimizer: Any = None, step: int = 0) -> None:
    """`step` is the number of steps that the optimizer had taken."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            dist_checkpointing.load_common_state_dict(str(path))
        except Exception as error:  # an unpickler raises whatever the bytes lead it to
            raise QuantizationError(f"{path} is damaged ({type(error).__name__}); copy it again.") from error
        template = _state(model, optimizer, loading=True)
        state = dist_checkpointing.load(template, str(path))
    for index, chunk in enumerate(model):
        unwrap(chunk).load_state_dict(state[f"model{index}"])
    for index, part in enumerate(_optimizers(optimizer)):
        loaded = state["optimizer"][index]
        adam = loaded.get("optimizer", loaded)
        adam["state"].pop("common_step", None)
        adam["param_groups"] = part.optimizer.state_dict()["param_groups"]
        if isinstance(part.optimizer, torch.optim.AdamW):
            for moments in adam["state"].values():
                moments["step"] = torch.tensor(float(step))
        else:  # Transformer Engine's and Apex's Adam count steps by group
            for group in adam["param_groups"]:
                group["step"] = step
        part.load_state_dict(loaded)
