// Finds an op's kernels, reads their parameter types, and calls them with views.
#pragma once

#include <opgraft/cpu.h>
#include <opgraft/cuda.h>

#include <tuple>

namespace opgraft::detail {

struct ParameterSpec {
  int32_t dtype;
  int32_t rank;
  uint32_t flags;
  bool is_output;
};

// Iterates over a call's tensors in the order of a kernel's parameters.
struct Cursor {
  const OpgraftCall* call;
  int num_size_inputs;
  int input = 0;
  int output = 0;
};

template <class T>
struct Parameter {
  static_assert(!std::is_same_v<T, T>,
                "a kernel takes In<T>, Maybe<T>, std::vector<In<T>> and then Out<T>, by value");
};

template <class T, int Rank>
struct Parameter<View<T, Rank>> {
  static constexpr bool kIsOutput = !std::is_const_v<T>;
  static constexpr ParameterSpec spec{dtype_of<std::remove_const_t<T>>(), Rank, 0, kIsOutput};
  static View<T, Rank> take(Cursor& at) {
    return View<T, Rank>(kIsOutput ? *at.call->outputs[at.output++] : *at.call->inputs[at.input++]);
  }
};

template <class T, int Rank>
struct Parameter<Maybe<T, Rank>> {
  static constexpr ParameterSpec spec{dtype_of<T>(), Rank, OPGRAFT_OPTIONAL, false};
  static Maybe<T, Rank> take(Cursor& at) {
    const OpgraftTensor* tensor = at.call->inputs[at.input++];
    return tensor ? Maybe<T, Rank>(*tensor) : Maybe<T, Rank>();
  }
};

template <class T, int Rank>
struct Parameter<std::vector<View<const T, Rank>>> {
  static constexpr ParameterSpec spec{dtype_of<T>(), Rank, OPGRAFT_VARIADIC, false};
  static std::vector<In<T, Rank>> take(Cursor& at) {
    std::vector<In<T, Rank>> views;
    while (at.input < at.call->num_inputs - at.num_size_inputs) {
      views.emplace_back(*at.call->inputs[at.input++]);
    }
    return views;
  }
};

template <class Op, class Ctx, class... P>
Types<std::decay_t<P>...> parameters_of(void (Op::*)(Ctx, P...) const);
template <class Ctx, class Op, class... P>
Types<std::decay_t<P>...> parameters_of(void (*)(Ctx, Op, P...));

// An op that defines `float operator()(float...)` gets its kernels from here.
template <class Op, class T, class Indices>
struct Elementwise;

template <class Op, class T, size_t... I>
struct Elementwise<Op, T, std::index_sequence<I...>> {
  template <size_t>
  using Input = In<T>;
  template <class Ctx>
  static void run(Ctx ctx, const Op& op, Input<I>... x, Out<T> y) {
    ctx.map(y, op, x...);
  }
};

template <class Op, class = void>
inline constexpr bool kIsElementwise = false;
template <class Op>
inline constexpr bool kIsElementwise<Op, std::void_t<decltype(&Op::operator())>> = true;

template <int N>
struct Preference : Preference<N - 1> {};
template <>
struct Preference<0> {};

// The overloads in order of preference: a method for this device, `run` for both devices, and an
// elementwise `operator()`.
template <class Op, class... T>
auto find_kernel(Cpu*, Types<T...>, Preference<4>) -> decltype(&Op::template cpu<T...>) {
  return &Op::template cpu<T...>;
}
template <class Op, class... T>
auto find_kernel(Cuda*, Types<T...>, Preference<4>) -> decltype(&Op::template cuda<T...>) {
  return &Op::template cuda<T...>;
}
template <class Op, class Ctx, class... T>
auto find_kernel(Ctx*, Types<T...>, Preference<3>) -> decltype(&Op::template run<T..., Ctx>) {
  static_assert(!std::is_member_pointer_v<decltype(&Op::template run<T..., Ctx>)>,
                "make `run` static and take the op as its second parameter: "
                "a lambda would otherwise capture the host's `this`");
  return &Op::template run<T..., Ctx>;
}
// With a deduced return type, an error in the kernel would have no backtrace to the op's file.
template <
    class Op, class Ctx, class T, std::enable_if_t<kIsElementwise<Op>, int> = 0,
    class Kernels = Elementwise<Op, T, std::make_index_sequence<Op::schema.names.inputs.count>>>
auto find_kernel(Ctx*, Types<T>, Preference<2>) -> decltype(&Kernels::template run<Ctx>) {
  return &Kernels::template run<Ctx>;
}
// Kernels for fixed types need not be templates.
template <class Op, class Row>
auto find_kernel(Cpu*, Row, Preference<1>) -> decltype(&Op::cpu) {
  return &Op::cpu;
}
template <class Op, class Row>
auto find_kernel(Cuda*, Row, Preference<1>) -> decltype(&Op::cuda) {
  return &Op::cuda;
}
template <class Op, class Row>
std::nullptr_t find_kernel(Context*, Row, Preference<0>) {
  return nullptr;
}

template <class Op, class Ctx, class Row>
using KernelType = decltype(find_kernel<Op>(static_cast<Ctx*>(nullptr), Row{}, Preference<4>{}));

template <class Op, class Ctx, class Row>
inline constexpr bool kHasKernel = !std::is_null_pointer_v<KernelType<Op, Ctx, Row>>;

template <class Op, class Row>
using KernelParameters = decltype(parameters_of(
    KernelType<Op, std::conditional_t<kHasKernel<Op, Cpu, Row>, Cpu, Cuda>, Row>{}));

// Not std::apply, which nvcc would also compile for the device, along with the kernel's host code.
template <class Op, class Ctx, class Row, class Views, size_t... I>
void call_with(const Op& op, const Ctx& ctx, const Views& views, std::index_sequence<I...>) {
  const auto kernel = find_kernel<Op>(static_cast<Ctx*>(nullptr), Row{}, Preference<4>{});
  if constexpr (std::is_member_pointer_v<KernelType<Op, Ctx, Row>>) {
    (op.*kernel)(ctx, std::get<I>(views)...);
  } else {
    kernel(ctx, op, std::get<I>(views)...);
  }
}

template <class Op, class Ctx, class Row, class... P>
void call_kernel(const Op& op, const OpgraftCall& call, Types<P...>) {
  size_t scratch_used = 0;
  Cursor at{&call, Op::schema.names.size_inputs.count};
  const std::tuple<P...> views{Parameter<P>::take(at)...};  // Braces evaluate left to right.
  call_with<Op, Ctx, Row>(op, Ctx(call, scratch_used), views, std::index_sequence_for<P...>{});
}

template <class Op, class Row>
void run_kernel(const Op& op, const OpgraftCall& call) {
  if constexpr (kHasKernel<Op, Cpu, Row>) {
    if (call.device == OPGRAFT_DEVICE_CPU) {
      return call_kernel<Op, Cpu, Row>(op, call, KernelParameters<Op, Row>{});
    }
  }
#if OPGRAFT_CUDA
  if constexpr (kHasKernel<Op, Cuda, Row>) {
    if (call.device == OPGRAFT_DEVICE_CUDA) {
      call_kernel<Op, Cuda, Row>(op, call, KernelParameters<Op, Row>{});
#ifdef __CUDACC__
      check_cuda(cudaGetLastError());  // For kernels launched with <<<...>>>.
#endif
      return;
    }
  }
#endif
  throw std::invalid_argument("has no kernel for this device");
}

}  // namespace opgraft::detail
