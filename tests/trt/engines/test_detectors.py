"""torchvision's detectors and a YOLO, with no edit. `compile` itself compares the values too."""

import pytest
import torch
from detector_models import SIZE, YoloV8, faster_rcnn, mask_rcnn, prepared, retinanet
from support import engine_of

pytestmark = [pytest.mark.tensorrt, pytest.mark.slow]


def assert_same_boxes(found, wanted):
    """TF32 may reorder near-ties, and decide otherwise at a threshold."""
    assert abs(len(found) - len(wanted)) <= 2
    assert (torch.cdist(wanted, found.cpu()).amin(1) < 0.2).float().mean() > 0.85


@pytest.mark.parametrize("make", [faster_rcnn, mask_rcnn, retinanet])
def test_a_detector_equals_pytorch(make):
    model, images = prepared(make), [torch.rand(3, *SIZE)]
    engine = engine_of(model, (images,), graft=True, fallback=True)
    assert "as a mask on a fixed size" in engine.description
    [found], [wanted] = engine([images[0].cuda()]), model(images)
    assert found.keys() == wanted.keys()
    assert_same_boxes(found["boxes"], wanted["boxes"])


def test_yolo_equals_pytorch():
    model, (example, image) = prepared(YoloV8), torch.rand(2, 1, 3, *SIZE)
    engine = engine_of(model, (example,), graft=True, fallback=True)
    assert_same_boxes(*(rows[rows[:, 4] > 0] for rows in (engine(image.cuda()), model(image))))
