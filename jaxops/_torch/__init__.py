"""The pieces of `jaxops.torch`."""
