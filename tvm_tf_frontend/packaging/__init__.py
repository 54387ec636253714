"""What ships with a compiled library: a C header, or a wheel."""
