#include "host/expressions.h"

namespace opgraft::host {

Expression::Expression(OpgraftStep step, const Expression* a, const Expression* b)
    : step_(step), a_(a), b_(b) {
  mImpl = this;
}

int64_t Expression::evaluate(const std::vector<Extents>& inputs, Estimate estimate) const {
  if (isConstant()) return step_.value;
  if (step_.code == OPGRAFT_EXTENT) return inputs[step_.a][step_.b];
  if (isSizeTensor()) {
    if (estimate == Estimate::least) return 0;
    return (estimate == Estimate::typical ? a_ : b_)->evaluate(inputs, estimate);
  }
  const Range result = apply(step_.code, Range::exactly(a_->evaluate(inputs, estimate)),
                             Range::exactly(b_->evaluate(inputs, estimate)));
  if (!result.is_exact()) fail("a shape expression overflows or divides by zero");
  return result.low;
}

const nv::IDimensionExpr* ExpressionBuilder::extent(int input, int axis) {
  return &expressions_.emplace_back(OpgraftStep{OPGRAFT_EXTENT, input, axis, 0, 0}, nullptr,
                                    nullptr);
}

const nv::IDimensionExpr* ExpressionBuilder::constant(int64_t value) {
  return &expressions_.emplace_back(OpgraftStep{OPGRAFT_CONSTANT, 0, 0, value, 0}, nullptr,
                                    nullptr);
}

const nv::IDimensionExpr* ExpressionBuilder::operation(nv::DimensionOperation code,
                                                       const nv::IDimensionExpr& a,
                                                       const nv::IDimensionExpr& b) {
  if (uint32_t(code) > OPGRAFT_CEIL_DIV) return nullptr;
  if (a.isConstant() && b.isConstant()) {
    const Range folded = apply(int32_t(code), Range::exactly(a.getConstantValue()),
                               Range::exactly(b.getConstantValue()));
    if (folded.is_exact()) return constant(folded.low);
  }
  return &expressions_.emplace_back(OpgraftStep{int32_t(code), 0, 0, 0, 0}, &own(a), &own(b));
}

const nv::IDimensionExpr* ExpressionBuilder::declareSizeTensor(int32_t output,
                                                               const nv::IDimensionExpr& typical,
                                                               const nv::IDimensionExpr& bound) {
  return &expressions_.emplace_back(OpgraftStep{OPGRAFT_COUNTED, 0, output, 0, 0}, &own(typical),
                                    &own(bound));
}

}  // namespace opgraft::host
