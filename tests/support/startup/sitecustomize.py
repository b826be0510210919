"""Python runs this first in each process that `make test` starts. `make test-all` goes without it.

The garbage collector takes half the time of a short script, by scanning torch's objects on import and at exit.
"""

import atexit
import gc
import sys

gc.set_threshold(200_000, 50, 100)
atexit.register(lambda: "triton" in sys.modules or gc.freeze())  # Triton would report its objects as leaks
