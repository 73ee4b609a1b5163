"""All that depends on the hardware: devices, processes, compiling and kernel rewrites."""
