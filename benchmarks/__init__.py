"""te_quant beside BF16 and ModelOpt, in one run on one GPU. See docs/benchmarks.md."""
