"""The platforms, and the choice of one."""
