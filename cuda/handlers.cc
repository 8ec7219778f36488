#include "cuda/handlers.h"

#include "common/calls.h"
#include "common/descriptor_decoding.h"
#include "cuda/local/passes.h"

namespace jax_attn::cuda {
namespace {

template <auto read, auto run>
ffi::Error local(cudaStream_t stream, ffi::RemainingArgs operands,
                 ffi::ResultBuffer<ffi::U32> words, ffi::RemainingRets results, AxisRule axis0,
                 AxisRule axis1, AxisRule axis2, ScoreRule score, LaunchRule launch) {
  return guarded("jax_attn local attention", [&] {
    const auto call = read(operands, results, {axis0, axis1, axis2}, score);
    const Workspace workspace = {words->typed_data(), static_cast<int64_t>(words->element_count())};
    run(call, launch, workspace, Device(stream));
  });
}

auto bind_local() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::PlatformStream<cudaStream_t>>()
      .RemainingArgs()
      .Ret<ffi::Buffer<ffi::U32>>()
      .RemainingRets()
      .Attr<AxisRule>("axis0")
      .Attr<AxisRule>("axis1")
      .Attr<AxisRule>("axis2")
      .Attr<ScoreRule>("score")
      .Attr<LaunchRule>("launch");
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_attn_cuda_local_forward,
                              (local<read_local_forward, local_forward>), bind_local());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_attn_cuda_local_backward,
                              (local<read_local_backward<void>, local_backward>), bind_local());

}  // namespace jax_attn::cuda
