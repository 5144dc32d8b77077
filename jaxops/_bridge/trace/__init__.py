"""What JAX sees: the primitive, and its batching, sharding and derivatives."""
