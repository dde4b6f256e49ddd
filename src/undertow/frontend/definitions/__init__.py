"""The Python objects that kernels are made from: funcs, builtins, vectors and annotations."""
