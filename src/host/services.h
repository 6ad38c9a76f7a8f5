// What a plugin may ask of its host: a logger and an allocator.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "core/cuda_driver.h"
#include "tensorrt/api.h"

namespace opgraft::host {

namespace nv = nvinfer1;

// Serves plugins built for any version of TensorRT.
void* logger_finder();

// Adds to the errors that take_log gives.
void log_error(const std::string& message);
// The errors that plugins have logged on this thread since the last call.
std::string take_log();

class Resources final : public nv::IPluginResourceContext {
 public:
  nv::IGpuAllocator* getGpuAllocator() const noexcept override { return &allocator_; }
  void* getErrorRecorder() const noexcept override { return nullptr; }

  size_t live_allocations() const { return allocator_.buffers.size(); }

 private:
  struct Allocator final : nv::IGpuAllocator {
    void* allocate(uint64_t size, uint64_t alignment, uint32_t flags) noexcept override;
    bool deallocate(void* memory) noexcept override;

    std::mutex mutex;
    std::map<void*, std::unique_ptr<cuda::Buffer>> buffers;
  };

  mutable Allocator allocator_;
};

}  // namespace opgraft::host
