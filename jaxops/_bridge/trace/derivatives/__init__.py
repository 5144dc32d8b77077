"""The ways of differentiating an op, one in each file."""
