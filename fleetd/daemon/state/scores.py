"""Which of a run's results wait for `score`, or for the merge of their shards.

A cell is stored as done once its result is verified, so nothing that `score` does can run it again. Until it has its
scores, users see its `score_state` in place of that.
"""

from collections.abc import Iterator

from fleetd.daemon.state.run import LiveRun


def keys_to_score(run: LiveRun, *, with_failed: bool) -> Iterator[list[int]]:
    """The keys of the results that the run's current scorer, or a merge, has yet to process, a page at a time."""
    return run.store.keys_to_score(run.id, run.spec.score.id if run.spec.score else "", with_failed=with_failed)
