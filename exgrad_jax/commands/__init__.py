"""The commands. Each joins the layers below it, and loads JAX only once its flags are read."""
