"""A `cached_property` that makes no thread wait for another object's value.

In Python 3.11 the standard one has a lock for all the instances of a class. So a service's users would take turns at
each request or query that it caches.
"""

import sys
from typing import TYPE_CHECKING

__all__ = ["cached_property"]

if TYPE_CHECKING or sys.version_info >= (3, 12):
    from functools import cached_property
else:

    class cached_property:
        def __init__(self, method):
            self._method = method

        def __get__(self, instance, owner=None):
            if instance is None:
                return self
            return vars(instance).setdefault(self._method.__name__, self._method(instance))
