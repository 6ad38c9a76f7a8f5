"""A plugin from a few lines of ATen, and a converter that replaces a PyTorch call with it."""

import torch
from torch.nn import functional

from opgraft.plugin import Plugin
from opgraft.torch2trt import ConversionContext, tensorrt_converter, torch2trt

resize = Plugin(
    "resize",
    proto="repeated int64 size = 1; string mode = 2; bool aligned = 3;",
    forward="""
    const at::Tensor& x = input_tensors[0];
    at::Tensor& y = output_tensors[0];
    const std::string& mode = msg.mode();
    if (mode == "nearest") at::upsample_nearest2d_out(y, x, msg.size());
    else if (mode == "bilinear") at::upsample_bilinear2d_out(y, x, msg.size(), msg.aligned());
    else if (mode == "bicubic") at::upsample_bicubic2d_out(y, x, msg.size(), msg.aligned());
    else if (mode == "area") at::adaptive_avg_pool2d_out(y, x, msg.size());
    else TORCH_CHECK(false, "there is no mode ", mode);
    """,
)


@tensorrt_converter("torch.nn.functional.interpolate")
def convert_interpolate(ctx: ConversionContext) -> None:
    x, y, options = ctx.method_args[0], ctx.method_return, ctx.method_kwargs
    mode, aligned = options.get("mode", "nearest"), options.get("align_corners")
    resize.add_to_network(ctx.network, [x], [y], size=y.shape[2:], mode=mode, aligned=aligned)


class Thumbnail(torch.nn.Module):
    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return functional.interpolate(image, (32, 48), mode="area").clamp(0, 1)


if __name__ == "__main__":
    model, image = Thumbnail().eval(), torch.rand(1, 3, 100, 150)
    converted = torch2trt(model, [image])
    print(converted.backend, "differs by", float((converted(image) - model(image)).abs().max()))
