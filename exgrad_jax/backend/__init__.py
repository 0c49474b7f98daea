"""All that is about hardware: devices and hosts, compiler options, and the CPU's convolutions."""
