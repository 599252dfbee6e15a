"""The machine: how long kernels take, what current they draw, and what a sensor records of that."""
