"""Starting ranks, joining them into a group, and naming the one that fails."""
