"""Rewrites other projects' custom nodes in standard ONNX, where that needs no op of opgraft's.

Each rewrite is a function as for `NodeMapping.convert`, but returns only the outputs.
"""

import functools
from collections.abc import Callable, Collection, Sequence

import onnx_ir as ir

from opgraft.base.mappings import THIRD_PARTY, NodeMapping, NodeMatch
from opgraft.graph.builder import Builder
from opgraft.graph.foreign import (
    anchors,
    detector_layers,
    layers,
    matrices,
    regions,
    scans,
    selections,
    soft_nms,
    transformers,
)
from opgraft.graph.inference import Inference
from opgraft.graph.node_reading import ANY_DOMAIN

Rewrite = Callable[[ir.Node, Builder, Inference], Sequence[ir.Value]]
_OLDEST_OPSET = 11

# A name that anybody might choose counts only in its project's domain.
_REWRITES: list[tuple[Collection[str], Sequence[str], Rewrite]] = [
    (["mmdeploy"], ["Mark"], layers.marker),
    (["mmdeploy"], ["Gelu"], layers.gelu),
    (["mmdeploy", ""], ["LayerNorm"], layers.layer_norm),
    (ANY_DOMAIN, ["GatherTopk"], selections.gather_topk),
    (ANY_DOMAIN, ["GridPriorsTRT"], selections.grid_priors),
    (ANY_DOMAIN, ["ScaledDotProductAttentionTRT"], matrices.attention_with_weights),
    (ANY_DOMAIN, ["TRTInstanceNormalization", "MMCVInstanceNormalization"], layers.instance_norm),
    (["mmcv"], ["cummax", "cummin"], scans.running_extreme),
    (ANY_DOMAIN, ["MMCVCornerPool"], scans.corner_pool),
    (ANY_DOMAIN, ["MMCVCARAFE", "MMCVCARAFENaive"], matrices.carafe),
    (ANY_DOMAIN, ["MMCVMaskedConv2d"], layers.masked_convolution),
    (ANY_DOMAIN, ["MMCVPSAMask"], regions.psa_mask),
    (ANY_DOMAIN, ["PrRoIPool"], regions.precise_roi_pool),
    (["mmcv"], ["SoftNonMaxSuppression"], soft_nms.soft_nms),
    (ANY_DOMAIN, ["QKVTRT", "QKVTRT2"], matrices.attention),
    (ANY_DOMAIN, ["InverseTRT"], matrices.inverse),
    (ANY_DOMAIN, ["Clip_TRT"], layers.clip),
    (ANY_DOMAIN, ["LReLU_TRT"], layers.leaky_relu),
    (ANY_DOMAIN, ["CustomGeluPluginDynamic"], layers.biased_gelu),
    (ANY_DOMAIN, ["GroupNormalizationPlugin"], layers.group_norm),
    (ANY_DOMAIN, ["InstanceNormalization_TRT"], layers.instance_norm_with_attributes),
    (ANY_DOMAIN, ["ResizeNearest_TRT"], layers.nearest_upsampling),
    (ANY_DOMAIN, ["BatchTilePlugin_TRT"], detector_layers.batch_tile),
    (ANY_DOMAIN, ["CoordConvAC"], detector_layers.with_coordinates),
    (ANY_DOMAIN, ["FlattenConcat_TRT"], detector_layers.flatten_and_join),
    (ANY_DOMAIN, ["Normalize_TRT"], detector_layers.l2_norm),
    (ANY_DOMAIN, ["Reorg_TRT"], detector_layers.reorg),
    (ANY_DOMAIN, ["Region_TRT"], detector_layers.region),
    (ANY_DOMAIN, ["SpecialSlice_TRT"], detector_layers.boxes_of_detections),
    (ANY_DOMAIN, ["PriorBox_TRT"], anchors.prior_boxes),
    (ANY_DOMAIN, ["GridAnchor_TRT", "GridAnchorRect_TRT"], anchors.grid_anchors),
    (ANY_DOMAIN, ["CustomEmbLayerNormPluginDynamic"], transformers.embedding),
    (ANY_DOMAIN, ["DisentangledAttention_TRT"], transformers.disentangled_logits),
    (ANY_DOMAIN, ["CustomSkipLayerNormPluginDynamic"], transformers.skip_layer_norm),
    (ANY_DOMAIN, ["CustomFCPluginDynamic"], transformers.fully_connected),
    (ANY_DOMAIN, ["CustomQKVToContextPluginDynamic"], transformers.bert_attention),
    (ANY_DOMAIN, ["fMHA_V2"], transformers.self_attention),
    (ANY_DOMAIN, ["fMHCA"], transformers.cross_attention),
    ([""], ["GroupNorm"], transformers.diffusion_group_norm),
    (ANY_DOMAIN, ["SplitGeLU"], transformers.gated_gelu),
    (ANY_DOMAIN, ["SeqLen2Spatial"], transformers.tokens_to_image),
]


def _convert(rewrite: Rewrite, node: ir.Node, graph: Builder, inference: Inference) -> NodeMatch:
    graph.require_opset(_OLDEST_OPSET)
    return NodeMatch(rewrite(node, graph, inference), THIRD_PARTY)


MAPPINGS = [
    NodeMapping(domains, op_type, functools.partial(_convert, rewrite))
    for domains, op_types, rewrite in _REWRITES
    for op_type in op_types
]
