// An operand of 3xTF32, split once for all the products that use it.
#pragma once

#include <opgraft/mma.cuh>

namespace opgraft::deform {

// Four floats as TF32 numbers, and the residuals of that rounding.
struct Tf32Pack {
  uint4 heads;
  uint4 residuals;

  Tf32Pack() = default;
  __device__ explicit Tf32Pack(uint4 x)
      : heads{head(x.x), head(x.y), head(x.z), head(x.w)},
        residuals{tf32_residual(x.x), tf32_residual(x.y), tf32_residual(x.z), tf32_residual(x.w)} {}

 private:
  __device__ static uint32_t head(uint32_t bits) { return tf32_rounded(bits) & 0xffffe000U; }
};

}  // namespace opgraft::deform
