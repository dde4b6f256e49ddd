"""Arrays on the host, and launching kernels on them.

Reading order: `pool`, `storage`, `layout` and `span` describe memory; `program` lists the
compiler's pipeline; `launch` runs a program through the transforms in force; `binding` and `kernel`
turn a Python call into a launch; `array` and the modules that it imports are `ut.Array`.
"""
