#include "cuda/handlers.h"

#include <vector>

#include "common/attributes.h"
#include "common/preconditions.h"
#include "cuda/local/passes.h"
#include "cuda/local/step/launch.h"
#include "cuda/report.h"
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
                 ffi::RemainingRets results, ffi::Dictionary dictionary) {
  return guarded("jax_attn local attention", [&] {
    const Attributes attributes(dictionary);
    const Device device(stream);
    run(read(attributes.buffers(operands, results), attributes.axes(),
             attributes.get<ScoreRule>("score")),
        attributes.get<LaunchRule>("launch"), preference(), workspace(words), device);
    device.finish();
  });
}

template <auto read, Role kRole>
ffi::Error half(cudaStream_t stream, ffi::RemainingArgs operands, Words words,
                ffi::RemainingRets results, ffi::Dictionary dictionary) {
  return guarded("jax_attn local attention", [&] {
    const Attributes attributes(dictionary);
    const Device device(stream);
    local_half(kRole,
               read(attributes.buffers(operands, results), attributes.axes(),
                    attributes.get<ProductRule>("product")),
               attributes.get<LaunchRule>("launch"), preference(), workspace(words), device);
    device.finish();
  });
}

ffi::Error step(cudaStream_t stream, ffi::RemainingArgs operands, Words words,
                ffi::RemainingRets results, ffi::Dictionary dictionary) {
  return guarded("jax_attn local attention", [&] {
    const Attributes attributes(dictionary);
    const Device device(stream);
    local_step(
        read_local_step(attributes.buffers(operands, results), attributes.axes(),
                        attributes.get<ScoreRule>("score"), attributes.get<StepRule>("step")),
        workspace(words), device);
    device.finish();
  });
}

template <auto read, auto run>
ffi::Error self_referential(cudaStream_t stream, ffi::RemainingArgs operands, Words words,
                            ffi::RemainingRets results, ffi::Dictionary dictionary) {
  return guarded("jax_attn self-referential attention", [&] {
    const Attributes attributes(dictionary);
    const Device device(stream);
    run(read(attributes.buffers(operands, results), attributes.get<RecurrenceRule>("rule")),
        workspace(words), device);
    device.finish();
  });
}

ffi::Error preconditions(cudaStream_t stream, ffi::AnyBuffer verdicts,
                         ffi::Result<ffi::AnyBuffer> copy, ffi::Dictionary dictionary) {
  return guarded("jax_attn", [&] {
    const auto messages = Attributes(dictionary).get<std::string_view>("messages");
    std::vector<Verdict> on_host(count_verdicts(verdicts, *copy));
    if (on_host.empty()) return;
    const auto copy_to = [&](void* to, cudaMemcpyKind kind) {
      check(cudaMemcpyAsync(to, verdicts.untyped_data(), verdicts.size_bytes(), kind, stream),
            "copying the verdicts");
    };
    copy_to(copy->untyped_data(), cudaMemcpyDeviceToDevice);
    copy_to(on_host.data(), cudaMemcpyDeviceToHost);
    check(cudaStreamSynchronize(stream), "waiting for the verdicts");
    enforce(on_host.data(), on_host.size(), messages, true);
  });
}

// The same without waiting for the device, and so without raising.
ffi::Error report(cudaStream_t stream, ffi::AnyBuffer verdicts, ffi::Result<ffi::AnyBuffer> copy,
                  ffi::Dictionary dictionary) {
  return guarded("jax_attn", [&] {
    const auto messages = Attributes(dictionary).get<std::string_view>("messages");
    const Device device(stream);
    ReportCall call = {static_cast<const Verdict*>(verdicts.untyped_data()),
                       static_cast<Verdict*>(copy->untyped_data()),
                       count_verdicts(verdicts, *copy),
                       0,
                       {}};
    for (const std::string& line : lines_of(messages)) {
      ++call.rule;
      call.message[line.copy(call.message, sizeof(call.message) - 1)] = '\0';
      device.launch(report_kernel, 1, kReportThreads, 0, call);
    }
  });
}

auto bind_stream() { return ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cudaStream_t>>(); }

auto bind_kernel() {
  return bind_stream().RemainingArgs().Ret<ffi::Buffer<ffi::U32>>().RemainingRets().Attrs();
}

// What a handler launches follows from its shapes, descriptors and addresses alone, so XLA may
// record that once, in a CUDA graph.
constexpr auto kJoinsGraphs = ffi::Traits::kCmdBufferCompatible;

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_attn_cuda_local_forward,
                              (local<read_local_forward, local_forward>), bind_kernel(),
                              {kJoinsGraphs});
XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_attn_cuda_local_backward,
                              (local<read_local_backward, local_backward>), bind_kernel(),
                              {kJoinsGraphs});
XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_attn_cuda_local_tangent,
                              (local<read_local_tangent, local_tangent>), bind_kernel(),
                              {kJoinsGraphs});
XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_attn_cuda_local_step, step, bind_kernel(), {kJoinsGraphs});
XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_attn_cuda_qk_product, (half<read_qk, Role::kQk>), bind_kernel(),
                              {kJoinsGraphs});
XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_attn_cuda_av_product, (half<read_av, Role::kAv>), bind_kernel(),
                              {kJoinsGraphs});
XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_attn_cuda_avt_product, (half<read_avt, Role::kAvt>),
                              bind_kernel(), {kJoinsGraphs});
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jax_attn_cuda_self_referential_forward,
    (self_referential<read_self_referential_forward, self_referential_forward>), bind_kernel(),
    {kJoinsGraphs});
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jax_attn_cuda_self_referential_backward,
    (self_referential<read_self_referential_backward, self_referential_backward>), bind_kernel(),
    {kJoinsGraphs});
XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_attn_cuda_preconditions, preconditions,
                              bind_stream().Arg<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>().Attrs());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_attn_cuda_report, report,
                              bind_stream().Arg<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>().Attrs(),
                              {kJoinsGraphs});

}  // namespace jax_attn::cuda
