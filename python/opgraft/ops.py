"""The bundled ops."""

from opgraft.bundled.grid_sample import GridSample
from opgraft.bundled.interpolate import Interpolate
from opgraft.bundled.silu import Silu
from opgraft.op import OpName, declare

grid_sample = declare(GridSample, OpName("opgraft", "grid_sample"))
interpolate = declare(Interpolate, OpName("opgraft", "interpolate"))
silu = declare(Silu, OpName("opgraft", "silu"))
