"""Replay: storage, n-step windows and priorities."""
