// Implements the host's logger, logger finder and GPU allocator.
#include "host/services.h"

#include "tensorrt/slots.h"

namespace opgraft::host {
namespace {

thread_local std::string logged_errors;

// A hand-built polymorphic object with one virtual method. The method is in two vtable slots: the
// one that TensorRT 8 and 10 use, and the one that TensorRT 11 uses.
class SingleMethodObject {
 public:
  SingleMethodObject(void* method, int slot_10, int slot_11) {
    vtable_[slot_10] = vtable_[slot_11] = method;
  }

 private:
  [[maybe_unused]] void* const* vptr_ = vtable_;
  void* vtable_[5] = {};
};

void log(void* /*self*/, int32_t severity, const char* message) noexcept {
  constexpr int32_t kError = 1;
  if (severity <= kError && message) log_error(message);
}

void* find_logger(void* /*self*/) noexcept {
  static SingleMethodObject logger(reinterpret_cast<void*>(log), tensorrt::kSlots10.log,
                                   tensorrt::kSlots11.log);
  return &logger;
}

}  // namespace

void* logger_finder() {
  static SingleMethodObject finder(reinterpret_cast<void*>(find_logger),
                                   tensorrt::kSlots10.find_logger, tensorrt::kSlots11.find_logger);
  return &finder;
}

void log_error(const std::string& message) {
  logged_errors += concat(logged_errors.empty() ? "" : "; ", message);
}

std::string take_log() { return std::exchange(logged_errors, {}); }

void* Resources::Allocator::allocate(uint64_t size, uint64_t /*alignment*/,
                                     uint32_t /*flags*/) noexcept {
  try {
    auto buffer = std::make_unique<cuda::Buffer>(size);
    void* memory = buffer->get();
    const std::scoped_lock lock(mutex);
    if (memory) buffers[memory] = std::move(buffer);
    return memory;
  } catch (const std::exception& error) {
    log(nullptr, 1, error.what());
    return nullptr;
  }
}

bool Resources::Allocator::deallocate(void* memory) noexcept {
  const std::scoped_lock lock(mutex);
  return !memory || buffers.erase(memory) > 0;
}

}  // namespace opgraft::host
