"""The typed settings and the presets."""
