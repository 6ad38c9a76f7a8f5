"""Builds op libraries from source, through a cache that processes can share."""
