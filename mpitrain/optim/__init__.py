"""Update rules and schedules, as pure functions."""
