// Turns an op's struct into its entry in the library's descriptor table.
#pragma once

#include <opgraft/detail/architectures.h>
#include <opgraft/detail/attributes.h>
#include <opgraft/detail/kernels.h>
#include <opgraft/detail/tracing.h>

#include <memory>

namespace opgraft::detail {

struct OpSpec {
  SchemaNames names;
  bool is_elementwise = false;
  std::vector<uint32_t> rule_flags;
  std::vector<AttributeSpec> attributes;
  std::vector<std::vector<ParameterSpec>> signatures;
  OpgraftOp entry{};  // With the devices and the functions filled in.
};

void register_op(OpSpec (*describe)()) noexcept;

// The message of the exception being handled, in thread-local storage.
const char* current_error() noexcept;

template <class Action>
const char* guarded(const Action& action) noexcept {
  try {
    action();
    return nullptr;
  } catch (...) {
    return current_error();
  }
}

template <class Op, class = void>
struct DtypesOf {
  using type = Floats;
};
template <class Op>
struct DtypesOf<Op, std::void_t<typename Op::dtypes>> {
  using type = typename Op::dtypes;
};

template <class T>
struct RowOf {
  using type = Types<T>;
};
template <class... T>
struct RowOf<Types<T...>> {
  using type = Types<T...>;
};

template <class Op, class = void>
inline constexpr bool kHasSetup = false;
template <class Op>
inline constexpr bool kHasSetup<Op, std::void_t<decltype(&Op::setup)>> = true;

template <class Op, class Dtypes = typename DtypesOf<Op>::type>
struct Binding;

template <class Op, class... Entry>
struct Binding<Op, Types<Entry...>> {
  template <class Ctx>
  static constexpr bool kRunsOn = (kHasKernel<Op, Ctx, typename RowOf<Entry>::type> && ...);
  static constexpr bool kRuns = kRunsOn<Cpu> || kRunsOn<Cuda>;
  static constexpr bool kRunIsMember = (kHasMemberRun<Op, typename RowOf<Entry>::type> || ...);
  static_assert(kRuns || !kRunIsMember,
                "make `run` static and take the op as its second parameter: "
                "a lambda would otherwise capture the host's `this`");
  static_assert(
      kRuns || kRunIsMember,
      "an op needs `operator()`, `cpu`, `cuda` or `static void run(Ctx, const Op&, ...)`. "
      "It has fixed types, or a template parameter for each type variable in `dtypes`");
  static constexpr bool kIsElementwise = (is_elementwise<Op, typename RowOf<Entry>::type>() && ...);
  static_assert(!kRuns || kIsElementwise || kHasShapeRule<Op>,
                "an op needs one `shape` method, unless it has an elementwise `operator()`");
  // A kernel of the op's own may rely on inputs of one shape.
  static constexpr bool kBroadcasts = !(kHasPrimaryKernel<Op, typename RowOf<Entry>::type> || ...);
  static_assert(!kIsElementwise || std::is_trivially_copyable_v<Op>,
                "an elementwise op is copied to the GPU, so it cannot hold strings or vectors: "
                "make a list attribute a SmallList<T>");

  static const char* create(const OpgraftValue* values, const OpgraftSetup* services,
                            void** instance) noexcept {
    return guarded([&] {
      auto op = std::make_unique<Op>();
      std::apply([&](const auto&... each) { (assign_attribute(each, *values++, *op), ...); },
                 Op::schema.attributes);
      if constexpr (kHasSetup<Op>) {
        if (services) {
          Setup setup(*services);
          op->setup(setup);
        }
      }
      *instance = op.release();
    });
  }

  static void destroy(void* instance) noexcept { delete static_cast<Op*>(instance); }

  static const char* trace([[maybe_unused]] const void* instance, const int32_t* ranks,
                           int32_t count, const OpgraftTape** tape) noexcept {
    return guarded([&] {
      Rule rule;
      Symbols symbols(rule, Op::schema.names, ranks, count);
      if constexpr (kIsElementwise) {
        const Shapes shape = kBroadcasts ? symbols.all_broadcast() : symbols.all_alike();
        *tape = rule.finish(Shapes(Op::schema.names.outputs.count, shape[0]));
      } else {
        *tape =
            rule.finish(call_rule(*static_cast<const Op*>(instance), &Op::shape, rule, symbols));
      }
    });
  }

  static const char* run(const void* instance, const OpgraftCall* call) noexcept {
    using Kernel = void (*)(const Op&, const OpgraftCall&);
    static constexpr Kernel kernels[] = {run_kernel<Op, typename RowOf<Entry>::type>...};
    return guarded([&] { kernels[call->signature](*static_cast<const Op*>(instance), *call); });
  }

  template <class... P>
  static std::vector<ParameterSpec> signature(Types<P...>) {
    constexpr detail::SchemaNames names = Op::schema.names;
    static_assert((int{Parameter<P>::spec.is_output} + ... + 0) == names.outputs.count &&
                      int{sizeof...(P)} == names.inputs.count + names.outputs.count,
                  "the schema must name each input and each output of the kernel");
    return {Parameter<P>::spec...};
  }

  static OpSpec describe() {
    OpSpec spec;
    spec.names = Op::schema.names;
    spec.is_elementwise = kIsElementwise;
    if constexpr (!kIsElementwise) spec.rule_flags = flags_of_rule(&Op::shape);
    const Op initial = Op();
    std::apply(
        [&](const auto&... each) {
          (spec.attributes.push_back(describe_attribute(each, initial)), ...);
        },
        Op::schema.attributes);
    spec.signatures = {signature(KernelParameters<Op, typename RowOf<Entry>::type>{})...};
    spec.entry.devices = (kRunsOn<Cpu> ? OPGRAFT_DEVICE_CPU : 0) |
                         (OPGRAFT_CUDA && kRunsOn<Cuda> ? OPGRAFT_DEVICE_CUDA : 0);
    spec.entry.create = create;
    spec.entry.destroy = destroy;
    spec.entry.trace = trace;
    spec.entry.run = run;
    return spec;
  }
};

}  // namespace opgraft::detail

#define OPGRAFT_JOIN_(a, b) a##b
#define OPGRAFT_JOIN(a, b) OPGRAFT_JOIN_(a, b)

// Adds an op to the library. The constructor priority makes this run before the library registers
// its plugins with TensorRT.
#define OPGRAFT_REGISTER(...)                                                                    \
  __attribute__((constructor(200))) static void OPGRAFT_JOIN(opgraft_register_, __COUNTER__)() { \
    ::opgraft::detail::register_op(::opgraft::detail::Binding<__VA_ARGS__>::describe);           \
  }                                                                                              \
  static_assert(true)
