"""NumPy on the host: functions of `ut.Array`s, which launch the definitions that kernels inline."""
