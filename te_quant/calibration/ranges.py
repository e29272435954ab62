"""The held scales of activations: each covers what the unquantized layers saw, unless the method clips that."""

from collections.abc import Callable, Sequence

from te_quant.calibration.histograms import Histograms
from te_quant.calibration.observations import Observations, Watcher, watched_by
from te_quant.collectives import together
from te_quant.errors import QuantizationError
from te_quant.methods import MSE, Method, Percentile
from te_quant.patches.layer import Layer
from te_quant.structure import Ranks
from te_quant.weights import wait_for_weights


def calibrate_ranges(
    layers: Sequence[Layer],
    peers: Ranks,
    run: Callable[[], object] | None,
    method: Method,
    others: Sequence[Watcher] = (),
) -> None:
    """Also checks that `run` reaches every layer, with finite values. `others` see the same tensors."""
    histograms = [Histograms(layers)] if isinstance(method, MSE | Percentile) else []
    with together(peers.all):
        observations = Observations(layers)
        if run is None:
            _require_no_data(layers)
        else:
            with watched_by(dict.fromkeys(layers, (observations, *histograms, *others))):
                run()
    wait_for_weights(*(layer.module for layer in layers))
    for observer in observations.layers.values():
        observer.see_weights()
    observations.reduce(peers.stage)
    with together(peers.pipeline):  # within a stage, all ranks now hold the same table
        _check(layers, observations, ran=run is not None)
    for counts in histograms:
        counts.reduce(peers.stage)
    for layer in layers:
        held = {}
        for kind in layer.quantizers.calibrated_kinds:
            sharing, extent = observations.sharing(layer, kind), observations.shared_extent(layer, kind)
            held[f"{kind}_extent"] = histograms[0].clip(sharing, kind, extent, method) if histograms else extent
        layer.quantizers.hold(**held)
        if run is not None:
            layer.idle_experts = tuple((observations.get(layer, "tokens") == 0).nonzero().flatten().tolist())


def _require_no_data(layers: Sequence[Layer]) -> None:
    for layer in layers:
        for kind in layer.quantizers.calibrated_kinds:
            raise QuantizationError(
                f"{layer.name}: its {kind} scale is calibrated on data; pass forward_loop, a function that "
                "runs the model on a few batches."
            )


def _check(layers: Sequence[Layer], observations: Observations, ran: bool) -> None:
    for layer in layers:
        name = layer.place.shared_name or layer.name
        if ran and not observations.get(layer, "ran").item():
            raise QuantizationError(
                f"{name}: the forward loop never reached this layer; give it data that does, or skip the layer."
            )
        for kind in observations.kinds(layer):
            below, above = observations.get(layer, kind).tolist()
            if not below + above < float("inf"):
                raise QuantizationError(
                    f"{name}: calibration found NaN or infinity in its {kind}; check the data and the weights."
                )
            if below + above == 0 and kind in layer.quantizers.calibrated_kinds:
                raise QuantizationError(
                    f"{name}: its {kind} was empty or all zero throughout calibration, which gives no scale; "
                    "use real data, or skip the layer."
                )
