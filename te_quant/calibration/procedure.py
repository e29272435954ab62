"""Taking a method through a model, or through one of its decoder layers."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from te_quant.calibration import awq, gptq, mse, smoothquant
from te_quant.calibration.blocks import Block, record_blocks
from te_quant.calibration.changes import Changes
from te_quant.calibration.observations import watched_by
from te_quant.calibration.ranges import calibrate_ranges
from te_quant.collectives import reduce_max, together
from te_quant.errors import QuantizationError
from te_quant.methods import AWQ, GPTQ, MSE, Max, Method, SmoothQuant
from te_quant.patches.layer import Layer, Outcome
from te_quant.preparation import prepared_layers
from te_quant.quantizer import CHOSEN
from te_quant.structure import Model, Ranks, chunks, modules, ranks
from te_quant.switching import reuse_weights
from te_quant.weights.access import runnable
from te_quant.weights.masters import master_refresher

ForwardLoop = Callable[[Any], object]
Progress = Callable[[int, int], object]
"""Is told how many of how many decoder layers are done."""

OUTSIDE = Outcome(notes=("rounded to nearest, as it lies outside the decoder layers",))


def calibrate_model(
    model: Model,
    forward_loop: ForwardLoop | None,
    method: Method,
    optimizer: Any = None,
    progress: Progress = lambda done, total: None,
) -> None:
    """Nothing changes on any rank unless all of it can."""
    peers = ranks(model)
    with together(peers.all):
        layers = prepared_layers(model)
        if method.changes_weights and forward_loop is None:
            raise QuantizationError(f"{method.name} needs data; pass forward_loop, which runs the model on some.")
        refresh_masters = master_refresher(model, optimizer) if method.changes_weights else None
    run = None if forward_loop is None else lambda: forward_loop(model)
    with _calibrating(model, layers, method):
        if refresh_masters is None or run is None:
            _calibrate_scales(layers, peers, run, method)
            return
        changes, rest = Changes(), dict.fromkeys(layers)
        with together(peers.all):
            with watched_by(rest):
                blocks = record_blocks(model, run, with_outputs=bool(peers.pipeline))
            _require_own_weights(model, [layer for block in blocks for layer in block.layers])
            try:
                for done, block in enumerate(blocks):
                    progress(done, len(blocks))
                    rest = {layer: None for layer in rest if layer not in block.layers}
                    with watched_by(rest):  # a block can be the whole model, whose earlier layers then run again
                        calibrate_block(block, method, Ranks(peers.stage), changes)
                    if block.calls[0].slot is not None:
                        changes.revert()
            finally:
                changes.revert()
            progress(len(blocks), len(blocks))
        if reduce_max(torch.tensor([float(bool(rest))], device="cpu"), peers.pipeline).item():
            with watched_by(dict.fromkeys(layers)):
                calibrate_ranges(list(rest), peers, run, Max())
            for layer in rest:
                layer.outcome = OUTSIDE
    changes.commit()
    refresh_masters()


def calibrate_block(block: Block, method: Method, peers: Ranks, changes: Changes) -> None:
    """Calibrate one decoder layer, and pass its outputs on. Call it in eval mode, without grad."""
    if not block.layers:
        block.advance()
    elif isinstance(method, GPTQ):
        gptq.calibrate(block, method, peers, changes)
        with reuse_weights(block.module):
            block.advance()
    else:
        if isinstance(method, SmoothQuant):
            smoothquant.calibrate(block, method, peers, changes)
        elif isinstance(method, AWQ):
            awq.calibrate(block, peers, changes)
        _calibrate_scales(block.layers, peers, block.advance, method)


def _require_own_weights(model: Model, layers: Sequence[Layer]) -> None:
    holders = Counter(parameter for module in modules(model) for parameter in module.parameters(recurse=False))
    for layer in layers:
        if any(holders[parameter] > 1 for parameter in layer.module.parameters(recurse=False)):
            raise QuantizationError(
                f"{layer.name}: another module shares the weight that this method would change; skip it."
            )


def _calibrate_scales(layers: Sequence[Layer], peers: Ranks, run: Callable[[], object] | None, method: Method) -> None:
    calibrate_ranges(layers, peers, run, method)
    if isinstance(method, MSE):
        mse.choose_weight_scales(layers)


@contextmanager
def _calibrating(model: Model, layers: Sequence[Layer], method: Method) -> Iterator[None]:
    """Eval mode without grad. After an error, the layers hold what they held."""
    modes = [(module, module.training) for module in modules(model)]
    before = [
        (layer.quantizers.held(), layer.quantizers.chosen_in_doubt, layer.outcome, layer.switches.enabled)
        for layer in layers
    ]
    try:
        for chunk in chunks(model):
            chunk.eval()
        for layer in layers:
            layer.switches.enabled, layer.quantizers.chosen_in_doubt = True, False
            if method.changes_weights or isinstance(method, MSE):  # the others leave an earlier method's result
                layer.quantizers.hold(**dict.fromkeys(CHOSEN))
                layer.outcome = Outcome()
        with torch.no_grad(), runnable(model):
            yield
    except BaseException:
        for layer, (held, in_doubt, outcome, _) in zip(layers, before, strict=True):
            layer.quantizers.hold(**held)
            layer.quantizers.chosen_in_doubt, layer.outcome = in_doubt, outcome
        raise
    finally:
        for layer, (*_, enabled) in zip(layers, before, strict=True):
            layer.switches.enabled = enabled
        for module, training in modes:  # parents first, so that a child's own mode has the last word
            if module.training != training:
                module.train(training)
