"""A progress bar for each phase of a build."""

from typing import Any

from tqdm import tqdm


def make_monitor(trt: Any) -> Any:
    class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.IProgressMonitor.__init__(self)
            self.bars: dict[str, tqdm[Any]] = {}

        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            self.bars[phase_name] = tqdm(desc=phase_name, total=num_steps, leave=False)

        def step_complete(self, phase_name: str, step: int) -> bool:
            """Returns False on Ctrl-C, which stops the build."""
            try:
                if (bar := self.bars.get(phase_name)) is not None:
                    bar.update(step + 1 - bar.n)
            except KeyboardInterrupt:
                return False
            return True

        def phase_finish(self, phase_name: str) -> None:
            if (bar := self.bars.pop(phase_name, None)) is not None:
                bar.close()

    return Monitor()
