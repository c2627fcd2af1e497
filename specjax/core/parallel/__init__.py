"""Devices, hosts and tensor parallelism."""
