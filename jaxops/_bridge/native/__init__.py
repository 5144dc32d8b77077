"""The native transport: XLA calls a Numba function directly. Imported only when one is used."""
