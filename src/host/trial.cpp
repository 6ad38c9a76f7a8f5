#include "host/trial.h"

#include <opgraft/dtype.h>

#include <chrono>
#include <cmath>
#include <deque>
#include <functional>
#include <thread>

namespace opgraft::host {
namespace {

void run_captured(const std::function<void()>& enqueue, void* stream) {
  std::optional<cuda::Graph> graph;
  try {
    graph.emplace(stream, enqueue);
  } catch (const Error& error) {
    fail("enqueue breaks a graph capture: it synchronises, allocates or uses the default stream; ",
         error.what());
  }
  cuda::synchronize(stream);
  graph->launch(stream);
  cuda::synchronize(stream);
}

size_t valid_bytes(const Blueprint& blueprint, const Outcome& outcome, size_t index) {
  OpgraftTensor output = outcome.outputs[index];
  for (int axis = 0; axis < output.rank; ++axis) {
    const int counter = blueprint.counter_of(index, axis);
    if (counter < 0) continue;
    OpgraftTensor count = outcome.outputs.at(counter);
    std::string bytes = outcome.memory[counter].inside;
    count.data = bytes.data();
    const int64_t extent = integer_at(count, 0);
    if (extent < 0 || extent > output.shape[axis]) {
      fail("output ", counter, " must hold an extent from 0 to ", output.shape[axis], ", got ",
           extent);
    }
    output.shape[axis] = extent;
  }
  return byte_size(output);
}

// Atomics may add in another order each time, so floats get a tolerance.
template <class T>
bool are_close(const std::string& a, const std::string& b, size_t bytes, double tolerance) {
  double error = 0;
  double norm = 0;
  for (size_t at = 0; at < bytes; at += sizeof(T)) {
    T x;
    T y;
    memcpy(&x, &a[at], sizeof x);
    memcpy(&y, &b[at], sizeof y);
    if (std::isfinite(float{x})) norm += double{x} * x;
    if (a.compare(at, sizeof x, b, at, sizeof x) != 0) error += std::pow(double{x} - y, 2);
  }
  return error <= tolerance * tolerance * norm;
}

}  // namespace

// Wide margins, so that a plugin which assumes a much larger output still lands in them.
GuardedBuffer::GuardedBuffer(size_t size)
    : size_(size), margin_((4 * size + 65536) / 256 * 256), buffer_(size + 2 * margin_) {}

void GuardedBuffer::fill(uint8_t pattern, void* stream) const {
  cuda::call("cuMemsetD8Async", buffer_.get(), pattern, size_ + 2 * margin_, stream);
}

GuardedBuffer::Snapshot GuardedBuffer::read(void* stream) const {
  std::string all(size_ + 2 * margin_, '\0');
  cuda::copy(all.data(), buffer_.get(), all.size(), stream);
  cuda::synchronize(stream);
  return {all.substr(0, margin_), all.substr(margin_, size_), all.substr(margin_ + size_)};
}

Outcome run_trial(Context& context, const Sample& sample, Manner manner, uint8_t pattern) {
  const Blueprint& blueprint = context.blueprint();
  const cuda::Stream own_stream;
  void* const stream = own_stream.get();
  Outcome outcome{pattern, context.reshape(sample.extents), {}, {}};

  std::deque<GuardedBuffer> written;
  std::vector<void*> outputs;
  outputs.reserve(outcome.outputs.size());
  for (const OpgraftTensor& output : outcome.outputs)
    outputs.push_back(written.emplace_back(byte_size(output)).data());
  void* const workspace = written.emplace_back(blueprint.workspace_size()).data();

  std::deque<cuda::Buffer> originals;
  std::deque<GuardedBuffer> read;
  std::vector<const void*> inputs;
  for (const std::string& bytes : sample.bytes) {
    originals.emplace_back(bytes.size(), bytes.data());
    inputs.push_back(read.emplace_back(bytes.size()).data());
    read.back().fill(0, stream);
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (blueprint.aliased_input(i) >= 0) inputs[blueprint.aliased_input(i)] = outputs[i];
  }
  const auto deliver = [&] {
    for (const GuardedBuffer& buffer : written) buffer.fill(pattern, stream);
    for (size_t i = 0; i < inputs.size(); ++i) {
      cuda::copy(const_cast<void*>(inputs[i]), originals[i].get(), sample.bytes[i].size(), stream);
    }
  };
  const auto enqueue = [&] {
    context.enqueue(inputs, outputs, blueprint.workspace_size() ? workspace : nullptr, stream);
  };

  // TensorRT asks for one plain run before a capture; it also gets the kernels loaded.
  if (manner != Manner::plain) {
    deliver();
    cuda::synchronize(stream);
    enqueue();
    cuda::call("cuCtxSynchronize");
    for (const GuardedBuffer& buffer : read) buffer.fill(0, stream);
    cuda::synchronize(stream);
  }
  if (manner == Manner::delayed) {
    void (*const pause)(void*) = [](void*) {
      std::this_thread::sleep_for(std::chrono::milliseconds(200));
    };
    cuda::call("cuLaunchHostFunc", stream, pause, nullptr);
  }
  if (manner == Manner::captured) {
    run_captured(
        [&] {
          deliver();
          enqueue();
        },
        stream);
  } else {
    deliver();
    if (manner == Manner::plain) cuda::synchronize(stream);
    enqueue();
  }
  cuda::call("cuCtxSynchronize");

  for (const GuardedBuffer& buffer : written) outcome.memory.push_back(buffer.read(stream));
  for (size_t i = 0; i < outputs.size(); ++i)
    outcome.valid_bytes.push_back(valid_bytes(blueprint, outcome, i));
  return outcome;
}

int first_difference(const Outcome& a, const Outcome& b) {
  for (size_t i = 0; i < a.outputs.size(); ++i) {
    const std::string& x = a.memory[i].inside;
    const std::string& y = b.memory[i].inside;
    const size_t bytes = a.valid_bytes[i];
    const int32_t dtype = a.outputs[i].dtype;
    const bool agrees = bytes == b.valid_bytes[i] &&
                        (x.compare(0, bytes, y, 0, bytes) == 0 ||
                         (dtype == OPGRAFT_FLOAT32 && are_close<float>(x, y, bytes, 1e-5)) ||
                         (dtype == OPGRAFT_FLOAT16 && are_close<half>(x, y, bytes, 2e-3)) ||
                         (dtype == OPGRAFT_BFLOAT16 && are_close<bfloat16>(x, y, bytes, 2e-2)));
    if (!agrees) return int(i);
  }
  return -1;
}

}  // namespace opgraft::host
