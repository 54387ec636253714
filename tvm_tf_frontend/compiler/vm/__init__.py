"""Compiling for TVM's Relax VM, where native host code cannot be had."""
