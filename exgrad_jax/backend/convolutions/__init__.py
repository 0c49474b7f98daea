"""Convolutions that are fast on a CPU, for the built-in networks and for users' own. Pure JAX."""
