import gc
import os

# As the daemon sets them for itself: the simulation runs its code in this process.
os.environ["OPENBLAS_NUM_THREADS"] = "1"
gc.set_threshold(50_000, 50, 100)
