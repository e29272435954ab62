import gc

gc.set_threshold(50_000)  # with torch and Megatron imported, the default spends a tenth of the time in the collector
