"""The ranks of a job: how they start, communicate, are timed and watched, and end."""
