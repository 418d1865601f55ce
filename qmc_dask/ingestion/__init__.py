"""From whatever the user has to `Observations`. Start at `pipeline`."""
