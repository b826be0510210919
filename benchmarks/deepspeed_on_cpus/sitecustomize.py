"""For DeepSpeed's runs in tools.py. On CPUs, Accelerate does not connect its ranks before `zero.Init`."""

import os

if "LOCAL_RANK" in os.environ:
    del os.environ["PYTHONPATH"]  # or each process that DeepSpeed starts as it is imported would do the same
    import deepspeed

    deepspeed.init_distributed("gloo")
