// Drives the grid_sample plugin in fp16 through the plugin host, at several sizes in one context.
// The grid mirrors the image, which makes the result easy to check.
//
//   host_grid_sample path/to/libopgraft_ops.so
#include <opgraft/dtype.h>

#include <cmath>
#include <cstdio>

#include "host/layer.h"

using namespace opgraft;

namespace {

constexpr int64_t kChannels = 3;

float max_error(host::Context& context, int64_t height, int64_t width) {
  std::vector<half> image(kChannels * height * width);
  for (size_t i = 0; i < image.size(); ++i) image[i] = std::sin(float(i));
  std::vector<float> grid;  // The coordinates may be fp32 even though the data is fp16.
  for (int64_t row = 0; row < height; ++row) {
    for (int64_t column = 0; column < width; ++column) {
      grid.push_back(1 - float(2 * column + 1) / float(width));
      grid.push_back(float(2 * row + 1) / float(height) - 1);
    }
  }

  const OpgraftTensor y =
      context.reshape({{1, kChannels, height, width}, {1, height, width, 2}})[0];
  const cuda::Stream stream;
  const cuda::Buffer x_memory(image.size() * sizeof(half), image.data());
  const cuda::Buffer grid_memory(grid.size() * sizeof(float), grid.data());
  const cuda::Buffer y_memory(byte_size(y));
  const cuda::Buffer workspace(context.build_config().workspace_size());
  context.enqueue({x_memory.get(), grid_memory.get()}, {y_memory.get()}, workspace.get(),
                  stream.get());

  std::vector<half> mirrored(numel(y));
  cuda::copy(mirrored.data(), y_memory.get(), byte_size(y), stream.get());
  cuda::synchronize(stream.get());
  float largest = 0;
  for (int64_t i = 0; i < numel(y); ++i) {
    const float error = std::abs(mirrored[i] - image[i + width - 1 - 2 * (i % width)]);
    largest = std::isnan(error) ? INFINITY : std::max(largest, error);
  }
  return largest;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) fail("usage: host_grid_sample path/to/libopgraft_ops.so");
  const host::Layer layer(
      host::find_creator(argv[1], "opgraft::grid_sample"),
      {host::Field::text("padding_mode", "border"), host::Field::integer("align_corners", 0)},
      {{OPGRAFT_FLOAT16, {1, kChannels, 4, 4}, {1, kChannels, 64, 64}, {1, kChannels, 200, 300}},
       {OPGRAFT_FLOAT32, {1, 4, 4, 2}, {1, 64, 64, 2}, {1, 200, 300, 2}}});
  host::Context context = layer.attach();
  bool passed = true;
  for (const auto& [height, width] : {std::pair{200, 300}, {4, 4}, {37, 91}}) {
    const float error = max_error(context, height, width);
    std::printf("%d x %d: largest error %.1e\n", height, width, error);
    passed &= error < 2e-3F;
  }
  return passed ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 2;
}
