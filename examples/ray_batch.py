"""Batch inference with Ray Data. The session takes its op library to workers with no compiler."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import ray

import opgraft

Batch = dict[str, np.ndarray]


class Predictor:
    def __init__(self, session: Any) -> None:
        self.session = session

    def __call__(self, batch: Batch) -> Batch:
        [scores] = self.session.run(None, {"image": batch["image"]})
        return {"id": batch["id"], "scores": scores}


def make_session(path: Path) -> Any:
    import torch

    library = opgraft.load(Path(__file__).with_name("gamma.cu"))

    class Model(torch.nn.Module):
        def forward(self, image: torch.Tensor) -> torch.Tensor:
            small = opgraft.ops.interpolate(library.gamma(image), 4, mode="bicubic", antialias=True)
            return small.flatten(1)  # type: ignore[no-any-return]

    example, shapes = (torch.rand(2, 3, 32, 32),), ({0: torch.export.Dim.DYNAMIC},)
    torch.onnx.export(Model().eval(), example, path, dynamic_shapes=shapes, verbose=False)
    return opgraft.session(path)


def predict(session: Any, images: np.ndarray, predictor: type = Predictor) -> np.ndarray:
    items = [{"id": index, "image": image} for index, image in enumerate(images)]
    results = ray.data.from_items(items, override_num_blocks=8).map_batches(
        predictor,
        fn_constructor_args=[session],
        batch_size=8,
        compute=ray.data.ActorPoolStrategy(size=2),
    )
    return np.stack(
        [row["scores"] for row in sorted(results.take_all(), key=lambda row: row["id"])]
    )


def main() -> None:
    images = np.random.default_rng(0).random((64, 3, 32, 32), np.float32)
    with tempfile.TemporaryDirectory() as folder:
        session = make_session(Path(folder, "model.onnx"))
        scores = predict(session, images)
    print("equal to one process:", np.array_equal(scores, session.run(None, {"image": images})[0]))


if __name__ == "__main__":
    main()
