"""Plugins from a few lines of ATen. docs/aten-plugins.md is the guide."""

from opgraft.plugin.definition import Plugin

__all__ = ["Plugin"]
