"""Filters and NMS on tensors of a fixed size."""

import onnx
import pytest
import torch
from support import Lambda, plain_session, run_session
from torch.export import Dim
from torch.nn import functional
from torch.utils import _pytree as pytree
from torchvision.ops import batched_nms, nms, remove_small_boxes, roi_align

import opgraft
from opgraft.pytorch.padding.twin import padded_twin


def detections(count=40, seed=0, scale=1.0):
    generator = torch.Generator().manual_seed(seed)
    corner, size = torch.rand(2, count, 2, generator=generator)
    scores = torch.rand(count, generator=generator) * scale
    classes = torch.randint(3, (count,), generator=generator)
    return torch.cat([corner, corner + size], 1) * 8, scores, classes


def filters_in_a_row(boxes, scores, classes):
    good = torch.where(scores > 0.3)[0]
    boxes, scores, classes = boxes[good], scores[good], classes[good]
    large = remove_small_boxes(boxes, 2.0)
    keep = batched_nms(boxes[large], scores[large], classes[large], 0.3)
    return keep, large, good[large][keep], boxes[large[keep]]


def masks_and_a_limit(boxes, scores, classes):
    keep = nms(boxes[scores > 0.5], scores[scores > 0.5], 0.3)[:5]
    return classes[scores > 0.5][keep], keep.shape[0] + 1


def best_of_each_level(boxes, scores, classes):
    chosen = []
    for level in (slice(0, 25), slice(25, 40)):
        is_good = scores[level] > 0.4
        values = scores[level][is_good]
        _, order = values.topk(min(6, values.shape[0]))
        chosen.append(torch.where(is_good)[0][order] + level.start)
    chosen = torch.cat(chosen)
    return chosen[batched_nms(boxes[chosen], scores[chosen], classes[chosen], 0.3)]


def several_labels(boxes, scores, classes):
    table = torch.stack([scores, scores * scores], 1)[classes > 0]
    rows, labels = torch.where(table > 0.3)
    return rows, labels, table[rows, labels], table[table > 0.3], table.T.reshape(-1)


def sorted_with_unsorted(boxes, scores, classes):
    values = scores[scores > 0.3]
    ranked, order = values.sort()
    return ranked - values, order, values[2:9:2], torch.arange(values.shape[0]) * values


def layers_on_each_row(boxes, scores, classes):
    rois = functional.pad(boxes[scores > 0.5], (1, 0))
    pooled = roi_align(boxes.reshape(1, 2, 8, 10), rois, 2).flatten(1)
    logits = functional.linear(pooled, boxes[:6].reshape(3, 8) / 8).softmax(1)
    best, label = logits.max(1)
    rois[:, 1::2] *= 2
    return best, label, logits.gather(1, classes[scores > 0.5][:, None]), rois


def joined_and_split(boxes, scores, classes):
    parts = [scores[scores > 0.6], scores[:20][scores[:20] > 0.2]]
    first, second = (torch.cat(parts) * 2).split([x.shape[0] for x in parts])
    return first, second + parts[1], torch.cat([first, scores[:2]])


def unused_rows_do_no_harm(boxes, scores, classes):
    divisors = classes[classes > 0]
    table = scores[:2][(classes - 1)[classes > 0] * 1]
    out_of_range = torch.where(classes > 0, classes, 99)[classes > 0]
    values = (scores - 0.3).log()[scores > 0.3]
    return (
        (divisors + 6) // divisors,
        (divisors + 6) % divisors,
        table,
        scores[out_of_range],
        values.sum(),
    )


def written_rows(boxes, scores, classes):
    good = torch.where(scores > 0.3)[0]
    flags, doubled = torch.zeros_like(scores), boxes.clone()
    flags[good[nms(boxes[good], scores[good], 0.3)]] = 1
    doubled[good] = boxes[good] * 2
    return flags, doubled


def filled_to_a_limit(boxes, scores, classes):
    best = boxes[scores > 0.5][nms(boxes[scores > 0.5], scores[scores > 0.5], 0.3)[:12]]
    good = scores[scores > 0.3]
    return (
        functional.pad(best.reshape(-1), (0, (12 - best.shape[0]) * 4)),
        functional.pad(best, (1, 2, 0, 50 - best.shape[0]), value=-1.0),
        functional.pad(good, (0, 20 - good.shape[0])),
    )


CASES = [
    filters_in_a_row,
    masks_and_a_limit,
    best_of_each_level,
    several_labels,
    sorted_with_unsorted,
    layers_on_each_row,
    joined_and_split,
    unused_rows_do_no_harm,
    written_rows,
    filled_to_a_limit,
]


def all_cases(*args):
    return {case.__name__: case(*args) for case in CASES}


def without_padding(path, session, *args):
    """Cuts each output to the count that names it, and checks what is cut off."""
    outputs = onnx.load(path).graph.output
    results = dict(zip((x.name for x in outputs), run_session(session, *args), strict=True))
    for counter in (x for x in outputs if x.name.startswith("count")):
        [count] = results.pop(counter.name)
        for name in counter.doc_string.removeprefix("The number of used rows in ").split(", "):
            results[name], rest = results[name].tensor_split([count])
            assert (rest == (0 if rest.is_floating_point() else -1)).all()
    return results


@pytest.mark.slow
def test_padding_keeps_the_results():
    model, example = Lambda(all_cases), detections()
    grafted = opgraft.graft(model, example, target="tensorrt")
    program = torch.onnx.export(grafted, example, optimize=False, verbose=False).exported_program
    for packs in (False, True):
        twin = padded_twin(model, program, packs)
        for seed, scale in enumerate([1.0, 1.0, 0.6, 0.1, 1000.0]):  # At 0.1 no score passes.
            args = detections(seed=seed, scale=scale)
            torch.testing.assert_close(twin(*args), pytree.tree_map(torch.as_tensor, model(*args)))


def test_padded_rows_rank_and_reduce_infinities_and_nan():
    def function(x, is_used):
        return x[is_used].sort(descending=True)[1], x[is_used].sort()[1], x[4:][is_used[4:]].max()

    args = torch.tensor([torch.inf, torch.nan, 1, 2, -torch.inf, 3]), torch.arange(6) < 5
    program = torch.export.export(model := Lambda(function), args).run_decompositions()
    torch.testing.assert_close(padded_twin(model, program, False)(*args), function(*args))


def tail(boxes, scores, classes):
    good = torch.where(scores > 0.3)[0]
    keep = good[batched_nms(boxes[good], scores[good], classes[good], 0.3)[:30]]
    return {"boxes": boxes[keep], "classes": classes[keep]}


@pytest.mark.slow
def test_a_dynamic_number_of_boxes(tmp_path):
    path, sizes = tmp_path / "m.onnx", (({0: Dim("n")},) * 3,)
    opgraft.export(Lambda(tail), detections(), path, sizes, graft=True, fixed_size=True)
    for session in (opgraft.session(path), plain_session(path)):
        shapes = {each.name: each.shape for each in session.get_outputs()}
        assert shapes == {"boxes": [30, 4], "classes": [30], "count": [1]}
        for args in map(detections, (0, 1, 9, 2000)):
            torch.testing.assert_close(without_padding(path, session, *args), tail(*args))


@pytest.mark.slow
@pytest.mark.parametrize(
    "backend", ["onnxruntime", pytest.param("tensorrt", marks=pytest.mark.tensorrt)]
)
def test_compile_returns_the_counts_beside_the_outputs(backend):
    model = Lambda(lambda *args: {**tail(*args), "total": args[1].sum()})
    compiled = opgraft.compile(model, detections(), backend, graft=True, fixed_size=True)
    args = detections(seed=1)
    result = compiled(*(x.cuda() if backend == "tensorrt" else x for x in args))
    (found, counts), wanted = (
        pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, result),
        model(*args),
    )
    assert counts.pop("total") is None
    assert found["boxes"].shape == (30, 4)
    assert found["classes"][-1] == -1
    torch.testing.assert_close(found | {x: found[x][:n] for x, n in counts.items()}, wanted)


class MeanScore(torch.nn.Module):
    def forward(self, boxes, scores, classes):
        good = scores > 0.3
        return scores[good][batched_nms(boxes[good], scores[good], classes[good], 0.3)].mean()


@pytest.mark.slow
def test_a_call_that_cannot_be_padded_is_named(tmp_path, caplog):
    model, path = MeanScore().eval(), tmp_path / "m.onnx"
    with pytest.raises(opgraft.Error, match=r"mean.* at \w+.py:\d+ cannot be padded"):
        opgraft.export(model, detections(), path, graft=True, fixed_size=True)
    opgraft.export(model, detections(), path, graft=True)
    assert "sizes still depend on data: mean" in caplog.text
    args = detections(seed=1)
    torch.testing.assert_close(run_session(opgraft.session(path), *args), model(*args))


def test_batched_nms_keeps_classes_apart_in_fp16_and_left_of_the_origin():
    boxes, scores, classes = detections(300)
    boxes, scores, classes = (boxes * 100 - 900).half(), scores.half(), classes * 40
    model = Lambda(lambda *args: batched_nms(*args, 0.3))
    grafted = opgraft.graft(model, (boxes, scores, classes), target="tensorrt")
    wanted = model(boxes.float() + 900, scores.float(), classes)
    assert torch.equal(grafted(boxes, scores, classes), wanted)
