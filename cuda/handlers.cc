#include "cuda/handlers.h"

#include "common/calls.h"
#include "common/descriptor_decoding.h"
#include "cuda/local/passes.h"
#include "cuda/self_referential/launch.h"

namespace jax_attn::cuda {
namespace {

using Words = ffi::ResultBuffer<ffi::U32>;

Workspace workspace(Words words) {
  require(reinterpret_cast<uintptr_t>(words->typed_data()) % 16 == 0,
          "the workspace must be aligned to 16 bytes");
  return {words->typed_data(), static_cast<int64_t>(words->element_count())};
}

template <auto read, auto run>
ffi::Error local(cudaStream_t stream, ffi::RemainingArgs operands, Words words,
                 ffi::RemainingRets results, ffi::Span<const int32_t> head_axes, AxisRule axis0,
                 AxisRule axis1, AxisRule axis2, ScoreRule score, LaunchRule launch) {
  return guarded("jax_attn local attention", [&] {
    const Device device(stream);
    run(read({operands, results, head_axes}, {axis0, axis1, axis2}, score), launch,
        workspace(words), device);
    device.finish();
  });
}

template <auto read, auto run>
ffi::Error self_referential(cudaStream_t stream, ffi::RemainingArgs operands, Words words,
                            ffi::RemainingRets results, ffi::Span<const int32_t> head_axes,
                            RecurrenceRule rule) {
  return guarded("jax_attn self-referential attention", [&] {
    const Device device(stream);
    run(read({operands, results, head_axes}, rule), workspace(words), device);
    device.finish();
  });
}

auto bind_buffers() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::PlatformStream<cudaStream_t>>()
      .RemainingArgs()
      .Ret<ffi::Buffer<ffi::U32>>()
      .RemainingRets()
      .Attr<ffi::Span<const int32_t>>("head_axes");
}

auto bind_local() {
  return bind_buffers()
      .Attr<AxisRule>("axis0")
      .Attr<AxisRule>("axis1")
      .Attr<AxisRule>("axis2")
      .Attr<ScoreRule>("score")
      .Attr<LaunchRule>("launch");
}

auto bind_self_referential() { return bind_buffers().Attr<RecurrenceRule>("rule"); }

// What a handler launches follows from its shapes, descriptors and addresses alone, so XLA may
// record that once, in a CUDA graph.
constexpr auto kJoinsGraphs = ffi::Traits::kCmdBufferCompatible;

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_attn_cuda_local_forward,
                              (local<read_local_forward, local_forward>), bind_local(),
                              {kJoinsGraphs});
XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_attn_cuda_local_backward,
                              (local<read_local_backward, local_backward>), bind_local(),
                              {kJoinsGraphs});
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jax_attn_cuda_self_referential_forward,
    (self_referential<read_self_referential_forward, self_referential_forward>),
    bind_self_referential(), {kJoinsGraphs});
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jax_attn_cuda_self_referential_backward,
    (self_referential<read_self_referential_backward, self_referential_backward>),
    bind_self_referential(), {kJoinsGraphs});

}  // namespace jax_attn::cuda
