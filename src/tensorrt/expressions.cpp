// Converts a shape tape to TensorRT's dimension expressions, with scale factors as integer ratios.
#include "tensorrt/expressions.h"

#include <cmath>

#include "core/attribute_text.h"

namespace opgraft::tensorrt {
namespace {

using Expr = const nv::IDimensionExpr*;

struct Ratio {
  int64_t numerator;
  int64_t denominator;
};

int64_t scaled(int64_t extent, double factor) { return scale(Range::exactly(extent), factor).low; }

// Returns the first extent in `range` for which the ratio and the factor give different results, or
// range.high + 1 if there is none.
int64_t first_mismatch(Ratio ratio, double factor, Range range) {
  int64_t extent = range.low;
  while (extent <= range.high &&
         extent * ratio.numerator / ratio.denominator == scaled(extent, factor)) {
    ++extent;
  }
  return extent;
}

// Approximates the factor by a convergent of its continued fraction. Picks the first convergent
// that matches the factor for the longest run of extents from 0.
Ratio ratio_for(double factor) {
  constexpr Range kCommonExtents{0, 1 << 16};
  Ratio best{0, 1};
  Ratio previous{0, 1};
  Ratio current{1, 0};
  int64_t best_limit = 0;
  for (long double rest = factor; rest < INT32_MAX && best_limit <= kCommonExtents.high;) {
    const auto whole = int64_t(rest);
    const Ratio next{whole * current.numerator + previous.numerator,
                     whole * current.denominator + previous.denominator};
    if (next.numerator > INT32_MAX || next.denominator > INT32_MAX) break;
    previous = std::exchange(current, next);
    if (const int64_t limit = first_mismatch(next, factor, kCommonExtents); limit > best_limit) {
      best = next;
      best_limit = limit;
    }
    rest = 1 / (rest - whole);
  }
  return best;
}

// Builds only the expressions that the outputs need. Requirements and the workspace size are
// evaluated separately, on integers.
class ExpressionCache {
 public:
  ExpressionCache(const OpgraftTape& tape, const std::vector<const nv::DimsExprs*>& inputs,
                  nv::IExprBuilder& builder)
      : tape_(tape), inputs_(inputs), builder_(builder), built_(tape.num_steps) {}

  Expr at(int32_t index) {
    if (!built_[index]) built_[index] = checked(build(tape_.steps[index]));
    return built_[index];
  }

 private:
  static Expr checked(Expr expr) {
    if (!expr) fail("TensorRT refused an expression of the shape rule");
    return expr;
  }
  Expr constant(int64_t value) { return checked(builder_.constant(value)); }
  Expr operation(int32_t code, Expr a, Expr b) {
    return checked(builder_.operation(nv::DimensionOperation(code), *a, *b));
  }

  Expr build(const OpgraftStep& step) {
    switch (step.code) {
      case OPGRAFT_CONSTANT:
        return constant(step.value);
      case OPGRAFT_EXTENT:
      case OPGRAFT_SIZE_VALUE:
        return inputs_[step.a]->d[step.b];
      case OPGRAFT_SCALE: {
        const Expr extent = at(step.a);
        if (extent->isConstant()) return constant(scaled(extent->getConstantValue(), step.factor));
        const Ratio ratio = ratio_for(step.factor);
        const Expr product = operation(OPGRAFT_PRODUCT, extent, constant(ratio.numerator));
        return operation(OPGRAFT_FLOOR_DIV, product, constant(ratio.denominator));
      }
      case OPGRAFT_COUNTED: {
        const Expr bound = at(step.a);
        const Expr typical = operation(OPGRAFT_CEIL_DIV, bound, constant(2));
        return builder_.declareSizeTensor(step.b, *typical, *bound);
      }
      default:
        return operation(step.code, at(step.a), at(step.b));
    }
  }

  const OpgraftTape& tape_;
  const std::vector<const nv::DimsExprs*>& inputs_;
  nv::IExprBuilder& builder_;
  std::vector<Expr> built_;
};

}  // namespace

void build_shapes(const OpgraftTape& tape, const std::vector<const nv::DimsExprs*>& inputs,
                  nv::DimsExprs* outputs, nv::IExprBuilder& builder) {
  ExpressionCache expressions(tape, inputs, builder);
  for (int i = 0; i < tape.num_outputs; ++i) {
    const OpgraftTapeShape& shape = tape.outputs[i];
    outputs[i].nbDims = shape.rank;
    for (int axis = 0; axis < shape.rank; ++axis)
      outputs[i].d[axis] = expressions.at(shape.steps[axis]);
  }
}

void check_scales(const OpgraftOp& op, const Inference& declared, const Inference& profile) {
  constexpr int64_t kMaxExtent = 1 << 26;  // Checking up to it takes under a second.
  const OpgraftTape& tape = *profile.tape;
  for (int i = 0; i < tape.num_steps; ++i) {
    const OpgraftStep& step = tape.steps[i];
    if (step.code != OPGRAFT_SCALE || declared.values[step.a].is_exact()) continue;
    const Range extents = profile.values[step.a];
    const std::string factor = to_text(Reals{step.factor}, false);
    if (extents.high > kMaxExtent) {
      fail_in(op, "the scale ", factor, " can be checked only for extents up to 2^26, got ",
              to_string(extents), ": give size= instead");
    }
    const int64_t wrong = first_mismatch(ratio_for(step.factor), step.factor, extents);
    if (wrong <= extents.high) {
      fail_in(
          op, "the scale ", factor, " takes the extent ", wrong, " to ", scaled(wrong, step.factor),
          ", which TensorRT's integer ratios do not: give size= instead, or narrow the profile");
    }
  }
}

}  // namespace opgraft::tensorrt
