"""Keys of a run's log that several packages read."""

STEPS = "time/total_timesteps"
STOPPED = "time/stopped_early"
