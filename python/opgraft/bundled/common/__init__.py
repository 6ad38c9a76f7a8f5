"""What the bundled ops share."""
