// The non-template parts of the kernel contexts: CPU feature detection, scratch memory allocation
// and the splitting of parallel loops.
#include <opgraft/cpu.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <exception>

#include "core/error.h"

namespace opgraft {
namespace {

Isa detect_isa() {
  Isa isa = Isa::baseline;
#ifdef __x86_64__
  // Every CPU with AVX2 and FMA also has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) isa = Isa::avx2;
  if (isa == Isa::avx2 && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    isa = Isa::avx512;
  }
#endif
  const char* setting = std::getenv("OPGRAFT_CPU_ISA");
  const std::string_view cap = setting ? setting : "";
  if (cap == "baseline") return Isa::baseline;
  if (cap == "avx2") return std::min(isa, Isa::avx2);
  if (cap.empty() || cap == "avx512") return isa;
  fail("OPGRAFT_CPU_ISA must be baseline, avx2 or avx512, got ", quote(cap));
}

}  // namespace

Isa best_isa() {
  static const Isa isa = detect_isa();
  return isa;
}

void* Context::take(size_t bytes) const {
  const size_t start = *used_;
  if (bytes > call_->workspace_size - start) {
    fail("the kernel asks for ", bytes, " bytes of scratch memory, but the shape rule left ",
         call_->workspace_size - start);
  }
  const size_t padded = (bytes + kScratchAlignment - 1) / kScratchAlignment * kScratchAlignment;
  *used_ = std::min(start + padded, call_->workspace_size);
  return static_cast<char*>(call_->workspace) + start;
}

void Cpu::split(int64_t count, int64_t grain, const void* body, Range range) const {
  if (count <= 0) return;
  constexpr int64_t kMaxTasks = 1024;
  grain = std::max<int64_t>(grain, 1);
  const int64_t grains = (count + grain - 1) / grain;
  const int64_t length = (grains + kMaxTasks - 1) / kMaxTasks * grain;
  const int64_t tasks = (count + length - 1) / length;

  // An exception must not propagate into the host's thread pool, so keep the first and rethrow it.
  std::atomic<bool> failed{false};
  std::exception_ptr error;
  auto task = [&](int64_t index) {
    try {
      range(body, index * length, std::min(count, (index + 1) * length));
    } catch (...) {
      if (!failed.exchange(true)) error = std::current_exception();
    }
  };
  if (tasks > 1 && call().parallel_for) {
    const OpgraftTask erased = [](void* user, int64_t i) {
      (*static_cast<decltype(task)*>(user))(i);
    };
    call().parallel_for(call().pool, tasks, erased, &task);
  } else {
    for (int64_t index = 0; index < tasks; ++index) task(index);
  }
  if (error) std::rethrow_exception(error);
}

}  // namespace opgraft
