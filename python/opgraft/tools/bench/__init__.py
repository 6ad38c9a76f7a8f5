"""Times the bundled ops against other implementations (their peers), and times whole models."""
