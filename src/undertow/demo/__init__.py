"""Full-waveform inversion: recovers a hidden map of wave speeds from recordings made around it.

Run it with `python -m undertow.demo [picture]`. It needs the `demo` extra.
"""
