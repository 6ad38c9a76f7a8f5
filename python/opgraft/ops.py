"""The bundled ops."""

from opgraft.bundled.bev_pool import BevPool
from opgraft.bundled.deform_conv2d import DeformConv2d
from opgraft.bundled.grid_sample import GridSample
from opgraft.bundled.interpolate import Interpolate
from opgraft.bundled.ms_deform_attn import MsDeformAttn
from opgraft.bundled.nms import DetectionNms, Nms
from opgraft.bundled.roi_align import MultilevelRoiAlign, RoiAlign, RoiAlignRotated
from opgraft.bundled.silu import Silu
from opgraft.op import OpName, declare

bev_pool = declare(BevPool, OpName("opgraft", "bev_pool"))
deform_conv2d = declare(DeformConv2d, OpName("opgraft", "deform_conv2d"))
detection_nms = declare(DetectionNms, OpName("opgraft", "detection_nms"))
grid_sample = declare(GridSample, OpName("opgraft", "grid_sample"))
interpolate = declare(Interpolate, OpName("opgraft", "interpolate"))
ms_deform_attn = declare(MsDeformAttn, OpName("opgraft", "ms_deform_attn"))
multilevel_roi_align = declare(MultilevelRoiAlign, OpName("opgraft", "multilevel_roi_align"))
nms = declare(Nms, OpName("opgraft", "nms"))
roi_align = declare(RoiAlign, OpName("opgraft", "roi_align"))
roi_align_rotated = declare(RoiAlignRotated, OpName("opgraft", "roi_align_rotated"))
silu = declare(Silu, OpName("opgraft", "silu"))
