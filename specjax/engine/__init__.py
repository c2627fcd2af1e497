"""The host side: options, text in and out, scheduling and compiled programs."""
