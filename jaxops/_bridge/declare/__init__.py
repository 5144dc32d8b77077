"""What the user wrote: the op, its options, its parameters and its shapes."""
