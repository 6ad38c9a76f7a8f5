// The services that the host provides to a plugin: a logger and a GPU allocator.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "core/cuda_driver.h"
#include "tensorrt/api.h"

namespace opgraft::host {

namespace nv = nvinfer1;

// An ILoggerFinder that works for plugins built against any supported version of TensorRT.
void* logger_finder();

// Appends to this thread's log, which take_log returns.
void log_error(const std::string& message);
// Returns and clears the errors that plugins have logged on this thread.
std::string take_log();

// The resources of one execution context. Its allocator tracks allocations, to detect leaks.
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
