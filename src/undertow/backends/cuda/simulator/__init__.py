"""A simulated GPU, which runs the GPU backend's code on the CPU."""
