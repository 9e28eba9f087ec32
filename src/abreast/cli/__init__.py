"""The commands: flags in, text or JSON out."""
