"""Seconds that compiling adds to calibration and the first step. Run it alone, with an empty TRITON_CACHE_DIR."""

from benchmarks.workloads import Workload, milliseconds


def run(runtime, args):
    name, preset = args.models[0], args.presets[0]
    workload = Workload(runtime, name)
    workload.forward_loop()
    workload.step()

    def first_step():
        workload.quantize(preset)
        workload.reusing_step()

    yield {"model": name, "preset": preset, "seconds": (milliseconds(first_step) - milliseconds(first_step)) / 1000}
