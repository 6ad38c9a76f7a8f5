// The CUDA kernels that are compiled in files of their own.
#pragma once

#include "geometry.h"

namespace opgraft::resize {

// For a geometry that `with_stencil` takes.
template <class T>
void launch_pointwise(const Cuda& ctx, Geometry g, const T* x, T* y);

// For mode `area`. Each launches nothing and returns false if it does not take the geometry.
template <class T>
bool try_small_windows(const Cuda& ctx, Geometry g, const T* x, T* y);
template <class T>
bool try_pooling(const Cuda& ctx, Geometry g, const T* x, T* y);

}  // namespace opgraft::resize
