"""An engine's weights while it runs: updating them, and taking them off the devices."""
