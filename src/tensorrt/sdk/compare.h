// Compares opgraft's declarations, in the namespace `own`, with those of an SDK's headers.
#pragma once

#include <NvInferRuntime.h>

#include <cstdio>
#include <cstring>

#include "tensorrt/slots.h"

#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

inline int compared = 0;
inline int differences = 0;

inline void compare(const char* what, int64_t ours, int64_t theirs) {
  ++compared;
  if (ours == theirs) return;
  ++differences;
  std::fprintf(stderr, "%s: opgraft has %ld, the SDK %ld\n", what, long{ours}, long{theirs});
}

// A pointer to a virtual method holds its slot's offset in bytes; on x86-64, plus one.
template <class Method>
int64_t slot_of(Method method) {
  int64_t offset = 0;
  std::memcpy(&offset, &method, sizeof offset);
  return offset / int64_t{sizeof(void*)};
}

#define SIZE(T) compare("size of " #T, sizeof(own::T), sizeof(nvinfer1::T))
#define OFFSET(T, m) compare(#T "::" #m, offsetof(own::T, m), offsetof(nvinfer1::T, m))
#define VALUE(v) compare(#v, int64_t(own::v), int64_t(nvinfer1::v))
#define SLOT(m) compare(#m, slot_of(&own::m), slot_of(&nvinfer1::m))

// The program's exit status.
inline int report() {
  std::printf("TensorRT %d.%d: %d of %d sizes, offsets, values and slots differ\n",
              NV_TENSORRT_MAJOR, NV_TENSORRT_MINOR, differences, compared);
  return differences == 0 ? 0 : 1;
}
