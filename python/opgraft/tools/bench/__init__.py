"""Times the bundled ops beside their peers."""
