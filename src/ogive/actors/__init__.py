"""Data collection: actors, their exploration, and the collectors that run them."""
