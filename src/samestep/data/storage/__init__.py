"""Files at a path or a URL, a cache of them on the node, and work on them that ranks share."""
