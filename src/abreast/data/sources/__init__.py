"""Where images come from. Each source turns one kind of DATA into items."""
