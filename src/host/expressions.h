// Records the shape expressions that a plugin builds, and evaluates them.
#pragma once

#include <deque>

#include "host/services.h"

namespace opgraft::host {

// Which value to take for a data-dependent extent: 0, its typical value, or its upper bound.
enum class ProfilePoint : uint8_t { min, opt, max };

// TensorRT gives a plugin a handle that forwards to an implementation object. This class and
// ExpressionBuilder each act as both the handle and the implementation.
class Expression final : public nv::IDimensionExpr, nv::apiv::VDimensionExpr {
 public:
  Expression(OpgraftStep step, const Expression* a, const Expression* b);
  Expression(const Expression&) = delete;
  Expression& operator=(const Expression&) = delete;

  bool isConstant() const override { return step_.code == OPGRAFT_CONSTANT; }
  int64_t getConstantValue() const override { return isConstant() ? step_.value : INT64_MIN; }
  bool isSizeTensor() const override { return step_.code == OPGRAFT_COUNTED; }

  // `inputs` holds each input's extents, or a size input's values.
  int64_t evaluate(const std::vector<Extents>& inputs, ProfilePoint point) const;
  // If this extent depends on the data, the index of the output that holds it. Otherwise -1.
  int counter() const { return isSizeTensor() ? step_.b : -1; }

 private:
  OpgraftStep step_;
  const Expression* a_;
  const Expression* b_;
};

class ExpressionBuilder final : public nv::IExprBuilder, nv::apiv::VExprBuilder {
 public:
  ExpressionBuilder() { mImpl = this; }
  ExpressionBuilder(const ExpressionBuilder&) = delete;
  ExpressionBuilder& operator=(const ExpressionBuilder&) = delete;

  const nv::IDimensionExpr* extent(int input, int axis);
  const nv::IDimensionExpr* constant(int64_t value) override;
  const nv::IDimensionExpr* operation(nv::DimensionOperation code, const nv::IDimensionExpr& a,
                                      const nv::IDimensionExpr& b) override;
  const nv::IDimensionExpr* declareSizeTensor(int32_t output, const nv::IDimensionExpr& typical,
                                              const nv::IDimensionExpr& bound) override;

 private:
  std::deque<Expression> expressions_;
};

inline const Expression& as_expression(const nv::IDimensionExpr& handle) {
  return static_cast<const Expression&>(handle);
}

}  // namespace opgraft::host
