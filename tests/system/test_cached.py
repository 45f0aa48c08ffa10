import threading
from concurrent.futures import ThreadPoolExecutor

from afterword._system.cached import cached_property


def test_two_objects_work_out_their_values_at_the_same_time_and_each_only_once():
    together = threading.Barrier(2, timeout=10)

    class Slow:
        @cached_property
        def place(self):
            return together.wait()

    both = [Slow(), Slow()]
    with ThreadPoolExecutor(2) as threads:
        places = list(threads.map(lambda each: each.place, both))
    assert sorted(places) == [0, 1]
    assert [each.place for each in both] == places
