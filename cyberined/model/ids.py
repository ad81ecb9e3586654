"""Types that keep one kind of name from being passed for another."""

from typing import NewType

Oid = NewType("Oid", str)
RunId = NewType("RunId", str)
