"""PyTorch modules as pure JAX functions, through the graph that `torch.export` records."""
