// Calls into ONNX Runtime, with statuses as exceptions and handles that release themselves.
#pragma once

#include <opgraft/register.h>

#include <memory>
#include <optional>

#include "core/error.h"
#include "core/tensor.h"
#include "onnxruntime/declarations.h"

namespace opgraft::ort {

class Api {
 public:
  Api(void* const* functions, bool has_scratch_buffer)
      : functions_(functions), has_scratch_buffer_(has_scratch_buffer) {}

  bool has_scratch_buffer() const { return has_scratch_buffer_; }

  template <class Function>
  Function* operator[](Slot<Function> slot) const {
    return reinterpret_cast<Function*>(functions_[slot.index]);
  }

  // The error's message, if the call fails.
  template <class Function, class... Arguments>
  std::optional<std::string> attempt(Slot<Function> slot, Arguments... arguments) const {
    const auto status = own(kReleaseStatus, (*this)[slot](arguments...));
    if (!status) return std::nullopt;
    return (*this)[kGetErrorMessage](status.get());
  }

  template <class Function, class... Arguments>
  void call(Slot<Function> slot, Arguments... arguments) const {
    if (const auto error = attempt(slot, arguments...)) fail(*error);
  }

  // For a function whose last parameter takes its result.
  template <class Result, class Function, class... Arguments>
  Result get(Slot<Function> slot, Arguments... arguments) const {
    Result result{};
    call(slot, arguments..., &result);
    return result;
  }

  template <class T>
  std::unique_ptr<T, void (*)(T*)> own(Slot<void(T*)> release, T* handle) const {
    return {handle, (*this)[release]};
  }

  // The barrier of every callback.
  template <class Action>
  Status* status_of(const Action& action) const noexcept {
    const char* error = detail::guarded(action);
    return error ? (*this)[kCreateStatus](kInvalidArgument, error) : nullptr;
  }

  Extents extents(const TypeAndShape* shape) const {
    Extents dims(get<size_t>(kGetRank, shape));
    call(kGetDimensions, shape, dims.data(), dims.size());
    return dims;
  }

  OpgraftTensor tensor(const TensorValue* value) const {
    const auto shape = own(kReleaseShape, get<TypeAndShape*>(kGetShape, value));
    const Extents dims = extents(shape.get());
    return make_tensor(get<void*>(kGetData, value), get<int>(kGetElementType, shape.get()),
                       dims.data(), dims.size());
  }

 private:
  void* const* functions_;
  bool has_scratch_buffer_;
};

}  // namespace opgraft::ort
