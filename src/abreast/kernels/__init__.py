"""Our own ways to compute some of torch's functions on a CPU. The C++ is built where it first runs."""
