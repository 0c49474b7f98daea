"""Tables, figures and a page, from run folders alone and without JAX."""
