"""Where a run's time goes: the record of all ranks' timers, its tables, its trace and its bottleneck."""
