"""Arrays on the host, and launching kernels on them.

Read `memory` first, which has layouts, storages and spans. `launch` then compiles programs and runs
them through the running transforms, `array` builds `ut.Array` on that, and `calling` turns a Python
call of a kernel into a launch. `numpy` gives arrays NumPy's functions.
"""
