import os

# As the daemon sets it for itself: the simulation runs its code in this process.
os.environ["OPENBLAS_NUM_THREADS"] = "1"
