"""Times calls. It imports no library under test, so that a peer's process can use it too."""

import statistics
import time


def seconds_of(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def median_seconds(duration, function, *arguments):
    """The median seconds of a call, over `duration` seconds and at least three calls."""
    times, end = [], time.perf_counter() + duration
    while len(times) < 3 or time.perf_counter() < end:
        times.append(seconds_of(function, *arguments))
    return statistics.median(times)
