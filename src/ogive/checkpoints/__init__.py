"""The checkpoint file, its array names and its migrations."""
