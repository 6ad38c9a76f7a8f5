// Builds an engine from an ONNX file with opgraft nodes, embeds their library, reloads the engine
// and runs it on zeros. It needs the full TensorRT. Dynamic extents all get the value EXTENT.
//
//   engine_from_onnx model.onnx path/to/libopgraft_ops.so [EXTENT]
#include <NvInfer.h>
#include <NvOnnxParser.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstdio>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

using namespace nvinfer1;

namespace {

class Logger : public ILogger {
  void log(Severity severity, const char* message) noexcept override {
    if (severity <= Severity::kWARNING) std::fprintf(stderr, "%s\n", message);
  }
};

void require(bool succeeded, const std::string& step) {
  if (!succeeded) throw std::runtime_error(step + " failed");
}

template <class T>
std::unique_ptr<T> own(T* object, const char* step) {
  require(object != nullptr, step);
  return std::unique_ptr<T>(object);
}

Dims with_extent(Dims dims, int64_t extent) {
  std::replace(dims.d, dims.d + dims.nbDims, int64_t{-1}, extent);
  return dims;
}

std::string build(ILogger& logger, const char* model, const char* library, int64_t extent) {
  const auto builder = own(createInferBuilder(logger), "making a builder");
  require(builder->getPluginRegistry().loadLibrary(library) != nullptr, "loading the op library");
  const auto flags = 1U << uint32_t(NetworkDefinitionCreationFlag::kSTRONGLY_TYPED);
  const auto network = own(builder->createNetworkV2(flags), "making a network");
  const auto parser = own(nvonnxparser::createParser(*network, logger), "making a parser");
  require(parser->parseFromFile(model, int(ILogger::Severity::kWARNING)), "parsing");

  const auto config = own(builder->createBuilderConfig(), "making a config");
  config->setPluginsToSerialize(&library, 1);
  IOptimizationProfile* profile = builder->createOptimizationProfile();
  for (int i = 0; i < network->getNbInputs(); ++i) {
    const ITensor* input = network->getInput(i);
    for (const auto point :
         {OptProfileSelector::kMIN, OptProfileSelector::kOPT, OptProfileSelector::kMAX}) {
      profile->setDimensions(input->getName(), point, with_extent(input->getDimensions(), extent));
    }
  }
  config->addOptimizationProfile(profile);
  const auto plan = own(builder->buildSerializedNetwork(*network, *config), "building");
  return {static_cast<const char*>(plan->data()), plan->size()};
}

void run(ILogger& logger, const std::string& plan, int64_t extent) {
  const auto runtime = own(createInferRuntime(logger), "making a runtime");
  runtime->setEngineHostCodeAllowed(true);  // Only for engines that you trust.
  const auto engine =
      own(runtime->deserializeCudaEngine(plan.data(), plan.size()), "loading the engine");
  const auto context = own(engine->createExecutionContext(), "making a context");

  std::vector<std::shared_ptr<void>> buffers;
  for (const TensorIOMode mode : {TensorIOMode::kINPUT, TensorIOMode::kOUTPUT}) {
    for (int i = 0; i < engine->getNbIOTensors(); ++i) {
      const char* name = engine->getIOTensorName(i);
      if (engine->getTensorIOMode(name) != mode) continue;
      size_t bytes = sizeof(int64_t);  // No element is wider.
      if (mode == TensorIOMode::kINPUT) {
        const Dims dims = with_extent(engine->getTensorShape(name), extent);
        require(context->setInputShape(name, dims), std::string("shaping ") + name);
        for (int axis = 0; axis < dims.nbDims; ++axis) bytes *= std::max<int64_t>(dims.d[axis], 1);
      } else {
        bytes += context->getMaxOutputSize(name);
      }
      void* memory = nullptr;
      require(cudaMalloc(&memory, bytes) == cudaSuccess, "allocating");
      buffers.emplace_back(memory, cudaFree);
      require(
          cudaMemset(memory, 0, bytes) == cudaSuccess && context->setTensorAddress(name, memory),
          "binding");
    }
  }
  require(context->enqueueV3(cudaStreamPerThread) && cudaDeviceSynchronize() == cudaSuccess,
          "running");
  std::printf("Ran an engine of %zu bytes with %d tensors\n", plan.size(),
              engine->getNbIOTensors());
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 3) throw std::runtime_error("usage: engine_from_onnx MODEL LIBRARY [EXTENT]");
  const int64_t extent = argc > 3 ? std::stoll(argv[3]) : 64;
  static Logger logger;
  run(logger, build(logger, argv[1], argv[2], extent), extent);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
