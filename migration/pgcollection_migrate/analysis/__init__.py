"""Find the reads of the global grid across a project."""
