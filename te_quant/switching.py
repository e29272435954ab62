"""The contexts that switch a prepared model's behaviour for a while."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from te_quant.preparation import prepared_layers
from te_quant.structure import Model, chunks, is_a
from te_quant.weights.whereabouts import comes_and_goes


@contextmanager
def reuse_weights(model: Model) -> Iterator[None]:
    """A context in which weights are taken not to change, so each is quantized once.

    Put it around one step's microbatches, and leave it before the optimizer steps. Offloaded and sharded
    weights are still quantized at each use, because a copy would take the memory that they are meant to save.
    """
    layers = prepared_layers(model)
    outermost = [layer.switches for layer in layers if not (layer.switches.reusing or comes_and_goes(layer.module))]
    # Unless it overlaps its reduction, Megatron's DDP does nothing with a gradient that is in `main_grad`.
    wrappers: list[Any] = chunks(model)
    hooks = not all(
        is_a(w, "megatron.DistributedDataParallel") and not w.ddp_config.overlap_grad_reduce for w in wrappers
    )
    for switches in outermost:
        switches.reusing, switches.gradient_hooks = True, hooks
    try:
        # Each change to a class empties Python's caches for it, so the swaps stay for all the microbatches.
        with ExitStack() as swaps:
            for patch in {type(layer).patch for layer in layers}:
                if patch is not None:
                    swaps.enter_context(patch().held())
            yield
    finally:
        for switches in outermost:
            switches.reusing, switches.gradient_hooks = False, True
            switches.forget_weight()


@contextmanager
def disabled(model: Model) -> Iterator[None]:
    """A context in which the model runs unquantized. With recomputation, run backward inside it too."""
    outermost = [layer.switches for layer in prepared_layers(model) if layer.switches.enabled]
    for switches in outermost:
        switches.enabled = False
    try:
        yield
    finally:
        for switches in outermost:
            switches.enabled = True
