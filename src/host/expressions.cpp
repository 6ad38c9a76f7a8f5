// The host's implementation of TensorRT's IExprBuilder and IDimensionExpr.
#include "host/expressions.h"

namespace opgraft::host {

Expression::Expression(OpgraftStep step, const Expression* a, const Expression* b)
    : step_(step), a_(a), b_(b) {
  mImpl = this;
}

int64_t Expression::evaluate(const std::vector<Extents>& inputs, ProfilePoint point) const {
  if (isConstant()) return step_.value;
  if (step_.code == OPGRAFT_EXTENT) return inputs[step_.a][step_.b];
  if (isSizeTensor()) {
    if (point == ProfilePoint::min) return 0;
    return (point == ProfilePoint::opt ? a_ : b_)->evaluate(inputs, point);
  }
  const Range result = apply(step_.code, Range::exactly(a_->evaluate(inputs, point)),
                             Range::exactly(b_->evaluate(inputs, point)));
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
  return &expressions_.emplace_back(OpgraftStep{int32_t(code), 0, 0, 0, 0}, &as_expression(a),
                                    &as_expression(b));
}

const nv::IDimensionExpr* ExpressionBuilder::declareSizeTensor(int32_t output,
                                                               const nv::IDimensionExpr& typical,
                                                               const nv::IDimensionExpr& bound) {
  return &expressions_.emplace_back(OpgraftStep{OPGRAFT_COUNTED, 0, output, 0, 0},
                                    &as_expression(typical), &as_expression(bound));
}

}  // namespace opgraft::host
