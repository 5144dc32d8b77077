"""The bridge: host code as a JAX operation. docs/architecture.md has the map."""
