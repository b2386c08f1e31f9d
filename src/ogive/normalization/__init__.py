"""Running statistics that normalize observations and rewards."""
