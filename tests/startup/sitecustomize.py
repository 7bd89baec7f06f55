"""For the processes that the tests start. Collecting garbage is a quarter of the time to import torch, and to exit."""

import atexit
import gc

gc.set_threshold(500_000)
atexit.register(gc.freeze)
