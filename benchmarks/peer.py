"""ModelOpt's nearest equivalent of each preset."""

import contextlib
import io

import modelopt.torch.quantization as mtq

CONFIGS = {
    "fp8": mtq.FP8_DEFAULT_CFG,
    "fp8-dynamic": mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG,
    "fp8-block": mtq.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG,
    "int8": mtq.INT8_DEFAULT_CFG,
    "w8a16": mtq.INT8_WEIGHT_ONLY_CFG,
    "w4a16": mtq.INT4_BLOCKWISE_WEIGHT_ONLY_CFG,
    "nvfp4": mtq.NVFP4_DEFAULT_CFG,
    "nvfp4a16": mtq.W4A16_NVFP4_CFG,
    "mxfp4": mtq.MXFP4_DEFAULT_CFG,
    "mxfp8": mtq.MXFP8_DEFAULT_CFG,
}


def quantize(workload, preset):
    with contextlib.redirect_stdout(io.StringIO()):
        mtq.quantize(workload.chunks[0], CONFIGS[preset], workload.forward_loop)


def weight_cache(workload):
    """A function that opens the cache for one step."""
    mtq.utils.enable_weight_cache(workload.chunks[0])
    return lambda: mtq.utils.weight_cache_scope(workload.chunks[0])


def tensor_quantizer(preset, kind, x):
    """The quantizer that a preset gives a weight or an input, calibrated on `x`."""
    entries = CONFIGS[preset]["quant_cfg"]
    attributes = next(entry["cfg"] for entry in entries if entry["quantizer_name"] == f"*{kind}_quantizer")
    quantizer = mtq.nn.TensorQuantizer(mtq.config.QuantizerAttributeConfig(**attributes)).cuda()
    if CONFIGS[preset]["algorithm"]:
        mtq.model_calib.max_calibrate(quantizer, lambda quantizer: quantizer(x), distributed_sync=False)
    return quantizer
