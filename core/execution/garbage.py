"""The garbage collector's settings, for the processes that rollmill owns."""

import gc

ALLOCATIONS_BETWEEN_COLLECTIONS = 10_000


def collect_less_often() -> None:
    """Call it once the imports are done. An API that runs in a user's program must not."""
    gc.freeze()  # the collector need not walk the imported modules again and again
    gc.set_threshold(ALLOCATIONS_BETWEEN_COLLECTIONS)  # nor steps and jobs, which pile up and form no cycles
