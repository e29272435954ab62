"""Weights that accelerate keeps in CPU memory or on disk, and brings in for each forward pass."""

import filecmp
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from te_quant.errors import QuantizationError
from te_quant.structure import Place, is_a

Slot = tuple[nn.Module, str]
"""A module, and the name of one of its parameters or buffers."""

TIES = "_te_quant_ties"
"""Where a module keeps the slots that hold the same weight as its own. Offloading makes separate objects of them."""


def offload_hook(module: nn.Module) -> Any:
    """The hook that brings in the module's weights, if they are offloaded."""
    hooks = [vars(module)["_hf_hook"]] if "_hf_hook" in vars(module) else []
    for hook in hooks:
        hooks += getattr(hook, "hooks", ())
        if getattr(hook, "offload", False):
            return hook
    return None


def forward_name(module: nn.Module) -> str:
    """The attribute whose method runs with the weights in place: accelerate moves `forward` inside its hooks."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


def refuse_gradients(module: nn.Module, name: str) -> None:
    """accelerate makes new parameters for each forward pass, so no optimizer would see their gradients."""

    def refuse(grad: Tensor) -> None:
        raise QuantizationError(
            f"{name}: an offloaded weight cannot be trained; freeze it, or load the model without offloading."
        )

    for parameter in module.parameters(recurse=False) if torch.is_grad_enabled() and offload_hook(module) else ():
        if parameter.requires_grad:
            parameter.register_hook(refuse)


def note_ties(places: Sequence[Place]) -> None:
    for place in places:
        if hook := offload_hook(place.module):
            loader, prefix = _origin(hook.weights_map, "")
            if f"{place.name}.".endswith(prefix) and is_a(loader, "accelerate.OffloadedWeightsLoader"):
                loader.te_quant_knows_ties = True  # the walk began at the model's top
    for model in (place.module for place in places if is_a(place.module, "transformers.PreTrainedModel")):
        tied: dict[str, list[str]] = {}
        for target, source in model.all_tied_weights_keys.items():
            tied.setdefault(source, [source]).append(target)
        for keys in tied.values():
            slots = [(model.get_submodule(key.rpartition(".")[0]), key.rpartition(".")[2]) for key in keys]
            for module, name in slots if any(offload_hook(module) for module, _ in slots) else ():
                vars(module).setdefault(TIES, {})[name] = slots


def tied_slots(module: nn.Module, name: str) -> list[Slot]:
    """All that hold this tensor, in the same order for each of them."""
    return vars(module).get(TIES, {}).get(name) or [(module, name)]


@contextmanager
def brought_in(modules: Sequence[nn.Module], write: bool) -> Iterator[None]:
    """The modules' own tensors on their execution devices. Tied ones are one object."""
    hooks = {module: hook for module in modules if (hook := offload_hook(module))}
    loaded: dict[Slot, Tensor] = {}
    with ExitStack() as restore:
        for module, hook in hooks.items():
            for name, holder in _offloaded(module, hook):
                if write and holder[name].dim() == 2:
                    _require_known_ties(*_origin(hook.weights_map, name))
                slots, empty = tied_slots(module, name), holder[name].to("meta")
                resident = (getattr(*slot) for slot in slots if not offload_hook(slot[0]) and slot[0] not in hooks)
                if (tensor := loaded.get(slots[0], next(resident, None))) is None:
                    tensor = _like(holder[name], hook.weights_map[name].to(hook.execution_device, empty.dtype))
                loaded[slots[0]] = tensor
                restore.callback(holder.__setitem__, name, _like(holder[name], empty))
                holder[name] = tensor
        for hook in hooks.values():  # or a forward pass in here would drop the changes
            restore.callback(setattr, hook, "offload", True)
            hook.offload = False
        try:
            yield
        finally:
            stores = {module: hooks.get(module) for module in modules} if write else {}
            for module, hook in stores.items():
                own = [name for name, _ in _offloaded(module, hook)] if hook else []
                for name in {*own, *vars(module).get(TIES, ())}:
                    for other, key in tied_slots(module, name):
                        if keeper := hooks.get(other) or offload_hook(other):
                            _store(*_origin(keeper.weights_map, key), getattr(module, name).detach().cpu())


def _offloaded(module: nn.Module, hook: Any) -> list[tuple[str, dict[str, Any]]]:
    holders: list[dict[str, Any]] = [module._parameters, *([module._buffers] if hook.offload_buffers else [])]
    return [
        (name, holder)
        for holder in holders
        for name, tensor in holder.items()
        if tensor is not None and name not in module._non_persistent_buffers_set
    ]


def _like(old: Tensor, values: Tensor) -> Tensor:
    return nn.Parameter(values.detach(), old.requires_grad) if isinstance(old, nn.Parameter) else values


def _origin(weights: Any, key: str) -> tuple[Any, str]:
    """The whole model's weights, and the key among them."""
    while is_a(weights, "accelerate.PrefixedDataset"):
        weights, key = weights.dataset, weights.prefix + key
    return weights, key


def _require_known_ties(loader: Any, key: str) -> None:
    """`disk_offload` gives tied weights a file each, and only the model around them knows of the tie."""
    index = {} if hasattr(loader, "te_quant_knows_ties") else getattr(loader, "index", None) or {}
    for other in index if key in index and "safetensors_file" not in index[key] else ():
        own, theirs = (Path(loader.save_folder) / f"{name}.dat" for name in (key, other))
        if other != key and index[other] == index[key] and filecmp.cmp(own, theirs, shallow=False):
            raise QuantizationError(f"{key} may be tied to {other}; pass the whole model to weight_access first.")


def _store(weights: Any, key: str, tensor: Tensor) -> None:
    in_memory = getattr(weights, "state_dict", weights)
    if key in in_memory:
        in_memory[key].detach().copy_(tensor)
    elif not torch.equal(_bytes(weights[key].to("cpu", tensor.dtype)), _bytes(tensor)):
        _store_on_disk(weights, key, tensor)


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1).view(torch.uint8)


def _store_on_disk(loader: Any, key: str, tensor: Tensor) -> None:
    """Always in a new file: the present one may be the user's checkpoint."""
    path, old = _own_folder(loader) / f"{uuid4().hex}.safetensors", loader.index[key]
    try:
        save_file({key: tensor.contiguous()}, path)
    except (OSError, SafetensorError) as error:
        raise QuantizationError(f"cannot write {key} to {path} ({error}); give offload_folder more room.") from error
    new = {"safetensors_file": str(path), "weight_name": key, "dtype": str(tensor.dtype).removeprefix("torch.")}
    loader.index.update({other: new for other, entry in loader.index.items() if entry is old})  # tied keys share one
    if (replaced := Path(old.get("safetensors_file", ""))).parent == path.parent:
        replaced.unlink()


def _own_folder(loader: Any) -> Path:
    """Inside the offload folder, unless that is a checkpoint. It lives as long as the model."""
    if "te_quant_folder" not in vars(loader):
        usable = loader.save_folder and not (Path(loader.save_folder) / "config.json").exists()
        loader.te_quant_folder = tempfile.mkdtemp(prefix="te_quant-", dir=loader.save_folder if usable else None)
        weakref.finalize(loader, shutil.rmtree, loader.te_quant_folder, ignore_errors=True)
    return Path(loader.te_quant_folder)
