"""One builder per algorithm family, which constructs its components from its settings."""
