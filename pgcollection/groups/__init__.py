"""Live process groups: building, checking and destroying collections."""
