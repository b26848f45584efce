"""From settings to stages, and what a run would compute."""
