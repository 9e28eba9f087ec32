"""The Python API: `abreast.train`, `resume`, `load` and `Run`."""
