// Translates shapes between the layouts of TensorRT 8 and of its successors, in either direction.
// The V2 plugin goes one way, and the plugin host the other.
#pragma once

#include <algorithm>
#include <deque>

#include "tensorrt/api.h"
#include "tensorrt/v2/declarations.h"

namespace opgraft::tensorrt::v2 {

namespace nv8 = nvinfer8;

template <class To, class From>
To translate_dims(const From& from) {
  To to{};
  to.nbDims = from.nbDims;
  std::copy_n(from.d, std::clamp<int>(from.nbDims, 0, OPGRAFT_MAX_RANK), to.d);
  return to;
}

template <class To, class From>
To translate_desc(const From& from) {
  return {translate_dims<decltype(To::dims)>(from.dims), from.type, from.format, from.scale};
}

struct Layout8 {
  using Extent = int32_t;
  using Shape = nv8::DimsExprs;
  using Expr = nv8::IDimensionExpr;
  using ExprImpl = nv8::VDimensionExpr;
  using Builder = nv8::IExprBuilder;
  using BuilderImpl = nv8::VExprBuilder;
};

struct Layout10 {
  using Extent = int64_t;
  using Shape = nv::DimsExprs;
  using Expr = nv::IDimensionExpr;
  using ExprImpl = nv::apiv::VDimensionExpr;
  using Builder = nv::IExprBuilder;
  using BuilderImpl = nv::apiv::VExprBuilder;
};

// Presents the host's expression builder to a plugin that expects the other layout. Some of the
// methods override in only one of the two layouts.
// NOLINTBEGIN(modernize-use-override)
template <class Plugin, class Host>
class BuilderAdapter final : public Plugin::Builder, Plugin::BuilderImpl {
 public:
  using Expr = typename Plugin::Expr;
  using Extent = typename Plugin::Extent;

  explicit BuilderAdapter(typename Host::Builder& host) : host_(host) { this->mImpl = this; }

  typename Plugin::Shape from_host(const typename Host::Shape& shape) {
    typename Plugin::Shape result{shape.nbDims, {}};
    for (int axis = 0; axis < shape.nbDims; ++axis) result.d[axis] = wrap(shape.d[axis]);
    return result;
  }

  static typename Host::Shape to_host(const typename Plugin::Shape& shape) {
    typename Host::Shape result{shape.nbDims, {}};
    for (int axis = 0; axis < std::min<int>(shape.nbDims, OPGRAFT_MAX_RANK); ++axis) {
      result.d[axis] = shape.d[axis] ? &unwrap(*shape.d[axis]) : nullptr;
    }
    return result;
  }

  const Expr* constant(Extent value) {
    const auto narrowed = typename Host::Extent(value);
    return narrowed == value ? wrap(host_.constant(narrowed)) : nullptr;
  }

  const Expr* operation(nv::DimensionOperation code, const Expr& a, const Expr& b) {
    return wrap(host_.operation(code, unwrap(a), unwrap(b)));
  }

  // TensorRT 8 has no extents that depend on a plugin's data, so the output is padded to its bound.
  const Expr* declareSizeTensor(int32_t /*output*/, const Expr& /*typical*/, const Expr& bound) {
    has_padded_ = true;
    return &bound;
  }
  bool has_padded() const { return has_padded_; }

 private:
  struct Wrapper final : Plugin::Expr, Plugin::ExprImpl {
    explicit Wrapper(const typename Host::Expr& expr) : wrapped(expr) { this->mImpl = this; }
    bool isConstant() const { return wrapped.isConstant(); }
    Extent getConstantValue() const { return Extent(wrapped.getConstantValue()); }
    bool isSizeTensor() const { return false; }

    const typename Host::Expr& wrapped;
  };

  const Expr* wrap(const typename Host::Expr* expr) {
    return expr ? &wrappers_.emplace_back(*expr) : nullptr;
  }
  static const typename Host::Expr& unwrap(const Expr& expr) {
    return static_cast<const Wrapper&>(expr).wrapped;
  }

  typename Host::Builder& host_;
  std::deque<Wrapper> wrappers_;
  bool has_padded_ = false;
};
// NOLINTEND(modernize-use-override)

}  // namespace opgraft::tensorrt::v2
