"""Work that drives engines."""
