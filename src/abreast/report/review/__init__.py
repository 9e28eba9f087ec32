"""Where a model goes wrong, reckoned from what it makes of each validation image. One module a task."""
