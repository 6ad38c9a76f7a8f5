"""Runs models, and plugins on their own."""
