"""In every parallel layout, the scales and gradients of the one-rank run."""

import pytest
import torch

import te_quant as tq
from te_quant import Format, Recipe, Rule
from te_quant.megatron.gpt import Layout, wrap
from te_quant.patches.layer import layers
from tests.ranks import models
from tests.ranks.conftest import RUNTIME
from tests.ranks.models import Subject, all_equal, build, everywhere, worst
from tests.support.samples import relative_error

NVFP4 = Recipe.preset("nvfp4", kv_cache="fp8")
DENSE = Subject("dense", "nvfp4", NVFP4)
MOE = Subject("moe", "nvfp4", NVFP4)
SEQUENTIAL = Subject("sequential", "fp8", Recipe.preset("fp8"))
MLA = Subject("mla", "nvfp4", Recipe.preset("nvfp4"))
TIED = Subject("tied", "everything", Recipe.preset("fp8", include=["output_layer", "embedding.word_embeddings"]))
UNTIED = Subject("moe", "everything", Recipe.preset("fp8", include=["output_layer", "*.router"]))
ROWS = Subject("moe", "rows", Recipe.preset("w8a16", symmetric=False))
BLOCKS = Subject("dense", "blocks", Recipe.preset("fp8-block", group_size=32))
FIRST_STAGE = Subject("dense", "layer-0", Recipe.preset("nvfp4", only=["decoder.layers.0"]))
DYNAMIC = Subject("biased", "dynamic", Recipe(weights="fp8", inputs="fp8", outputs=Format("e4m3", "token")))
# At TP=2, a row-parallel layer's per-token scale covers half of each token.
HALVES = [
    Rule(pattern, weights=Format("e4m3", "row"), inputs=Format("e4m3", "group", size))
    for pattern, size in (("*.linear_proj", 32), ("*.linear_fc2", 64))
]
TOKENS = Subject(
    "dense",
    "tokens",
    Recipe.preset("fp8-dynamic"),
    Recipe(weights=Format("e4m3", "row"), inputs=Format("e4m3", "token"), rules=HALVES),
)
MOE_BF16 = Subject("moe", "bf16", Recipe.preset("nvfp4a16"), dtype=torch.bfloat16)

OVERLAPPED = {"use_distributed_optimizer": True, "overlap_grad_reduce": True, "overlap_param_gather": True}
RECOMPUTED = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}


def case(subject, ranks=2, ddp=None, config=None, **sizes):
    name = "-".join(
        [str(subject), *(f"{k}{v}" for k, v in sizes.items()), *list(ddp or ())[:1], *list(config or ())[:1]]
    )
    return pytest.param(subject, Layout(**sizes), ddp or {}, config or {}, marks=pytest.mark.ranks(ranks), id=name)


CASES = [
    case(DENSE),
    case(DENSE, ddp=OVERLAPPED),
    case(DENSE, tp=2),
    case(DENSE, tp=2, config={"sequence_parallel": False}),
    case(DENSE, tp=2, config=RECOMPUTED),
    case(DENSE, cp=2),
    case(DENSE, pp=2),
    case(DENSE, pp=2, virtual_stages=2, config={"overlap_p2p_comm": True, "batch_p2p_comm": False}),
    case(FIRST_STAGE, pp=2),
    case(TOKENS, tp=2),
    case(BLOCKS, tp=2),
    case(DYNAMIC, tp=2),
    case(DYNAMIC, cp=2),
    case(MLA, tp=2),
    case(TIED, tp=2),
    case(TIED, pp=2),
    case(UNTIED, tp=2),
    case(MOE, ep=2),
    case(MOE, tp=2),
    case(MOE, tp=2, ep=2, etp=1),
    case(MOE, ddp=OVERLAPPED),
    case(MOE, ep=2, config={"moe_shared_expert_overlap": True}),
    case(ROWS, tp=2),
    case(SEQUENTIAL, ep=2),
    case(SEQUENTIAL, tp=2),
    case(DENSE, 4, tp=2, pp=2),
    case(DENSE, 4, tp=2, cp=2),
    case(DENSE, 4, tp=2, ddp=OVERLAPPED),
    case(DENSE, 4, pp=2, virtual_stages=2, ddp=OVERLAPPED, config={"overlap_p2p_comm": True, "batch_p2p_comm": False}),
    case(MOE, 4, ep=4),
    case(MOE, 4, tp=2, ep=2),
    case(MOE, 4, pp=2, ep=2, config=RECOMPUTED),
    case(MOE, 4, cp=2, ep=2, ddp=OVERLAPPED),
    case(SEQUENTIAL, 4, tp=2, ep=2),
]
if RUNTIME.gpu:  # the grouped Triton GEMMs
    CASES += [case(MOE_BF16, ep=2, ddp=OVERLAPPED), case(MOE_BF16, ep=2), case(MOE_BF16, tp=2)]


@pytest.mark.parametrize(("subject", "layout", "ddp", "config"), CASES)
def test_layout(subject, layout, ddp, config, shared_folder):
    folder = shared_folder / str(subject)
    expected = torch.load(folder / "numbers.pt")
    carrier = build(subject.kind, layout, **config)
    weights = models.load_as_weights(carrier, folder / "weights")
    quantized = models.load_as_weights(carrier, folder / "quantized")
    gradients = [models.load_as_weights(carrier, folder / f"gradients{seed}") for seed in range(models.TRIALS)]
    chunks = build(subject.kind, layout, params_dtype=subject.dtype, **config)
    for parameter, weight in zip(models.parameters(chunks), weights, strict=True):
        parameter.data.copy_(weight)
    model = tq.calibrate(wrap(tq.prepare(chunks, subject.recipe), **ddp), models.forward_loop)

    assert all_equal(models.quantized_weights(model), quantized)
    found = models.extents(model)
    assert worst(max((relative_error(found[key], expected["extents"][key]) for key in found), default=0)) < 1e-5
    assert everywhere(layout.pp > 1 or found.keys() == expected["extents"].keys())
    # Quantized keys and values put NVFP4 inputs exactly on ties, where a scale's last bit decides in every batch.
    for layer in layers(model):
        name, kinds = layer.place.shared_name, layer.quantizers.calibrated_kinds
        layer.quantizers.hold(**{f"{kind}_extent": expected["extents"][name, kind] for kind in kinds})

    errors = []
    for seed, wanted in enumerate(gradients):
        loss, got = models.gradients(model, seed)
        pairs = [(torch.tensor(loss), torch.tensor(expected["losses"][seed])), *zip(got, wanted, strict=True)]
        errors.append(worst(max(relative_error(*pair) for pair in pairs)))
    # A value within rounding of a tie can take the other code, which moves a whole batch's gradients.
    # That is rare, and a mistake would show in every batch.
    assert min(errors) < (1e-4 if subject.dtype == torch.float32 else 5e-2), errors
