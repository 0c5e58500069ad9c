"""Checking and generating data sets."""
