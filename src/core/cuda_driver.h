// The little that opgraft asks of CUDA outside kernels. It opens the driver when first used, so
// that neither building nor loading needs CUDA.
#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <utility>
#include <vector>

namespace opgraft::cuda {

bool available();
// Each one's name and architecture: 90 for sm_90.
std::vector<std::pair<std::string, int>> gpus();

// Null if there is no driver, or it lacks the function.
void* driver_function(const char* name) noexcept;
void check(int status, const char* name);

// The arguments must have exactly the types that the driver's function takes.
template <class... Arguments>
int try_call(const char* name, Arguments... arguments) noexcept {
  const auto function = reinterpret_cast<int (*)(Arguments...)>(driver_function(name));
  return function ? function(arguments...) : -1;
}

template <class... Arguments>
void call(const char* name, Arguments... arguments) {
  check(try_call(name, arguments...), name);
}

// The thread's context. Like the CUDA runtime, it takes device 0 where there is none.
void* current_context();

// Between any two of host and device. Returns before a copy on the device has finished.
void copy(void* to, const void* from, size_t bytes, void* stream);
void synchronize(void* stream);

// A stream that does not wait for the default stream.
class Stream {
 public:
  Stream();
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream();

  void* get() const { return stream_; }

 private:
  void* stream_ = nullptr;
};

bool is_capturing(void* stream);

// What `work` enqueues on a stream, captured as a CUDA graph.
class Graph {
 public:
  // Throws if the work does what no capture allows. The stream stays usable.
  Graph(void* stream, const std::function<void()>& work);
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;
  ~Graph();

  void launch(void* stream) const;

 private:
  void* executable_ = nullptr;
};

// Device memory. It may be made and freed while a stream is being captured.
class Buffer {
 public:
  explicit Buffer(size_t bytes, const void* contents = nullptr);
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer();

  void* get() const { return data_; }

 private:
  Buffer() = default;

  void* data_ = nullptr;
};

}  // namespace opgraft::cuda
