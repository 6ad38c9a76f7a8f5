"""The tools behind the commands: verify, doctor, check, selftest, bench and serving."""
