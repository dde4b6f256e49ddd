import gc

# With PyTorch and JAX loaded, full collections at the default rate take a tenth of the run.
gc.set_threshold(50_000)
