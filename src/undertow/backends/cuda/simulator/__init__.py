"""A device made of the CPU, which runs the GPU lowering where there is no GPU."""
