// The shape tape's operations on intervals, with saturation instead of overflow.
#include "core/range.h"

#include <opgraft/abi.h>

#include <algorithm>
#include <cmath>

#include "core/error.h"

namespace opgraft {
namespace {

__extension__ using Wide = __int128;

constexpr Range kUnbounded{INT64_MIN, INT64_MAX};

int64_t saturate(Wide value) { return int64_t(std::clamp<Wide>(value, INT64_MIN, INT64_MAX)); }

Wide floor_div(Wide a, Wide b) { return a / b - Wide{a % b != 0 && (a < 0) != (b < 0)}; }

// Bounds an operation that is monotonic in each operand by evaluating it at the endpoints. A result
// that overflows is never exact, so that a later step cannot turn it into a wrong exact number.
template <class Operation>
Range from_endpoints(Range a, Range b, Operation operation) {
  const auto [low, high] = std::minmax({operation(a.low, b.low), operation(a.low, b.high),
                                        operation(a.high, b.low), operation(a.high, b.high)});
  if (low >= INT64_MAX) return {INT64_MAX - 1, INT64_MAX};
  if (high <= INT64_MIN) return {INT64_MIN, INT64_MIN + 1};
  return {saturate(low), saturate(high)};
}

Range boolean_range(bool always, bool possibly) { return {int64_t{always}, int64_t{possibly}}; }

Range divide(int32_t code, Range a, Range b) {
  if (b.low == 0 && b.high > 0) b.low = 1;
  if (b.low <= 0 && b.high >= 0) return kUnbounded;
  const Range quotient = from_endpoints(a, b, [code](Wide x, Wide y) {
    return code == OPGRAFT_FLOOR_DIV ? floor_div(x, y) : -floor_div(-x, y);
  });
  if (a.high == INT64_MAX) return b.low > 0 ? Range{quotient.low, INT64_MAX} : kUnbounded;
  return quotient;
}

}  // namespace

Range apply(int32_t code, Range a, Range b) {
  const bool overlap = a.low <= b.high && b.low <= a.high;
  switch (code) {
    case OPGRAFT_SUM:
      return from_endpoints(a, b, [](Wide x, Wide y) { return x + y; });
    case OPGRAFT_PRODUCT:
      return from_endpoints(a, b, [](Wide x, Wide y) { return x * y; });
    case OPGRAFT_SUBTRACT:
      return from_endpoints(a, b, [](Wide x, Wide y) { return x - y; });
    case OPGRAFT_MAX:
      return {std::max(a.low, b.low), std::max(a.high, b.high)};
    case OPGRAFT_MIN:
      return {std::min(a.low, b.low), std::min(a.high, b.high)};
    case OPGRAFT_EQUAL:
      return boolean_range(overlap && a.low == a.high && b.low == b.high, overlap);
    case OPGRAFT_LESS:
      return boolean_range(a.high < b.low, a.low < b.high);
    case OPGRAFT_FLOOR_DIV:
    case OPGRAFT_CEIL_DIV:
      return divide(code, a, b);
    default:
      fail("the shape tape has the unknown operation ", code);
  }
}

Range scale(Range a, double factor) {
  const auto scaled = [factor](int64_t extent) {
    return saturate(Wide(std::clamp(std::floor(double(extent) * factor), -0x1p63, 0x1p63)));
  };
  return {scaled(a.low), a.high == INT64_MAX ? INT64_MAX : scaled(a.high)};
}

std::string to_string(Range range) {
  if (range.is_exact()) return concat(range.low);
  return range.high == INT64_MAX ? "?" : concat(range.low, "..", range.high);
}

}  // namespace opgraft
