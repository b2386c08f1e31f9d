"""Worker processes, local or on Ray, and memory accounting."""
