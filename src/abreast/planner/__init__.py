"""Pure functions from what the machine has to a Plan."""
