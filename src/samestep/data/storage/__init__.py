"""Files at a path or a URL, a cache of them on the node, and work on them that ranks share."""

from samestep import released

__getattr__ = released.moved_names(__name__)
