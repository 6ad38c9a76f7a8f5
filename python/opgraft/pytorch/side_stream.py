"""A separate CUDA stream, for a runtime that cannot or should not use the caller's."""

import torch


class SideStream:
    """Work that goes to `handle` inside a `with` block is ordered as if on the current stream.

    So tensors that belong to the caller's stream need no `record_stream`. It is not thread-safe.
    """

    def __init__(self, device: torch.device | None = None) -> None:
        self._stream = torch.cuda.Stream(device)
        self._event = torch.cuda.Event()
        self.device: torch.device = self._stream.device
        self.handle: int = self._stream.cuda_stream
        self._caller = torch.cuda.current_stream(self.device)

    def synchronize(self) -> None:
        self._stream.synchronize()

    def __enter__(self) -> None:
        # Making a Stream object takes longer than a small kernel, so the last one is kept.
        if torch._C._cuda_getCurrentRawStream(self.device.index) != self._caller.cuda_stream:
            self._caller = torch.cuda.current_stream(self.device)
        self._event.record(self._caller)
        self._event.wait(self._stream)

    def __exit__(self, *_: object) -> None:
        self._event.record(self._stream)
        self._event.wait(self._caller)
