"""With this folder on PYTHONPATH, every Python process that imports torch finds the simulated GPU, subprocesses too."""

import os

if os.environ.get("CUDA_VISIBLE_DEVICES") != "":
    import simulated_gpu

    simulated_gpu.plug_in()
