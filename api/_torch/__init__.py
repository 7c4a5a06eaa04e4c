"""PyTorch: the backend of `torch.compile`, and `from_torch`. torch is imported only when one is used."""
