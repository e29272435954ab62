"""The benchmarks that need a GPU and Transformer Engine. Name some of these:

[kernels] [steps] [calibration] [memory] [startup] [packed] [export] [huggingface] [loading] [distillation]
"""

import argparse
import json
import logging
import re
import warnings
from importlib import import_module
from pathlib import Path

from te_quant.megatron.runtime import megatron_runtime
from te_quant.recipe import PRESETS


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("benchmarks", nargs="+", choices=re.findall(r"\[(\w+)]", __doc__))
    parser.add_argument("--models", nargs="+", default=["dense-8b", "dense-1b", "moe-128"], help="See workloads.py.")
    parser.add_argument("--presets", nargs="+", default=["none", *PRESETS, "fp8-gradients"])
    parser.add_argument("--peer-presets", nargs="*", default=["fp8", "nvfp4", "w4a16", "mxfp4"], help="For ModelOpt.")
    parser.add_argument("--rounds", type=int, default=5, help="Timed turns of all arms, after two that are not.")
    parser.add_argument("--json", type=Path, help="Also write the figures here.")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    results = {}
    with megatron_runtime() as runtime:
        if not (runtime.gpu and runtime.transformer_engine):
            parser.error("the benchmarks need a GPU and Transformer Engine")
        print(runtime)
        for name in args.benchmarks:
            print(f"\n{name}")
            results[name] = []
            for row in import_module(f"benchmarks.{name}").run(runtime, args):
                print(
                    ", ".join(f"{key} {f'{x:.4g}' if isinstance(x, float) else x}" for key, x in row.items()),
                    flush=True,
                )
                results[name].append(row)
                if args.json:
                    args.json.write_text(json.dumps({"runtime": str(runtime), **results}, indent=1))


if __name__ == "__main__":
    main()
