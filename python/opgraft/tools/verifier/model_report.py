"""The report on a model, which tells a failure from a model that nothing could be compared with."""

from opgraft.tools.verifier.report import Report

OWN_BASELINE = "its standard form in fp32 computes it in the same way"


class ModelReport(Report):
    @property
    def has_nothing_to_compare(self) -> bool:
        """True for a model that runs, but has no original, kernel or 16-bit value."""
        return all(row.status == "not run" and row.detail == OWN_BASELINE for row in self.checks)

    def conclusion(self) -> list[str]:
        if self.has_nothing_to_compare:
            return ["The model runs, but nothing was compared: give its original with --original"]
        skipped = (f"{row.name} ({row.kind})" for row in self.checks if row.status == "not run")
        names = ", ".join(dict.fromkeys(skipped))
        if all(row.status == "not run" for row in self.checks):
            return [f"FAILED: nothing could be compared: {names}"]
        return [*([f"Not compared: {names}"] if names else []), *super().conclusion()]
