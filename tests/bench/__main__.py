"""`make bench`. docs/performance.md has the method and the current figures."""

import sys

from tests.bench import pods, scale, scheduling

BENCHMARKS = (
    scheduling.wall_time,
    scheduling.eta,
    pods.uneven,
    pods.gap,
    pods.empty_cells,
    pods.fetch,
    scale.submit,
    scale.status,
    scale.connections,
    scale.thousand,
)

if __name__ == "__main__":
    by_name = {benchmark.__name__: benchmark for benchmark in BENCHMARKS}
    if unknown := set(sys.argv[1:]) - by_name.keys():
        sys.exit(f"there is no benchmark called {', '.join(unknown)}; there are {', '.join(by_name)}")
    for name in sys.argv[1:] or by_name:
        for line in by_name[name]():
            print(f"{name}: {line}", flush=True)
