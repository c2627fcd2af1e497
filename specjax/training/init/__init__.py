"""Initialises the drafter that training starts from: a file for each family of methods."""
