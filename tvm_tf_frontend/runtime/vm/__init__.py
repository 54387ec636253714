"""Running a model on TVM's Relax VM: one that has no C runtime of its own."""
