#include "cuda/self_referential/launch.h"

#include "common/buffers.h"
#include "cuda/self_referential/kernels.h"

namespace jax_attn::cuda {
namespace {

bool is_word_aligned(const void* array) { return reinterpret_cast<uintptr_t>(array) % 4 == 0; }

template <class Call, class Kernel>
void launch(const Call& call, const Kernel* kernels, bool is_backward, const Workspace& workspace,
            const Device& device) {
  const SelfReferential& p = call.problem;
  const int64_t sequences = p.examples * p.heads;
  if (sequences == 0) return;
  require(is_word_aligned(p.inputs.x), "x must be aligned to 4 bytes");
  // Far beyond any GPU's memory, and small enough for 32-bit indices of cells and steps.
  require(p.dim * p.columns() <= int64_t{1} << 36 && p.length <= 1 << 30 && sequences <= INT32_MAX,
          "a matrix must have at most 2^36 elements, a sequence 2^30 steps, and a batch fewer than "
          "2^31 heads");
  const int64_t floats = recurrence_workspace_floats(p, is_backward);
  require(workspace.size >= sequences * floats, "the workspace is too small");

  const RecurrencePlan plan =
      plan_recurrence(p, is_backward, {device.multiprocessors(), device.most_shared_bytes()});
  device.launch(kernels[plan.kernel_bands], sequences * plan.parts, 32 * plan.warps,
                static_cast<int>(plan.shared_floats() * sizeof(float)),
                {call, plan, reinterpret_cast<float*>(workspace.words), floats});
}

}  // namespace

void load_recurrence_kernels() {
  for (ForwardKernel kernel : kRecurrenceForward) load_kernel(kernel);
  for (BackwardKernel kernel : kRecurrenceBackward) load_kernel(kernel);
}

void self_referential_forward(const SelfReferentialForward& call, const Workspace& workspace,
                              const Device& device) {
  launch(call, kRecurrenceForward, false, workspace, device);
}

void self_referential_backward(const SelfReferentialBackward& call, const Workspace& workspace,
                               const Device& device) {
  require(is_word_aligned(call.cotangents.y), "y's cotangent must be aligned to 4 bytes");
  launch(call, kRecurrenceBackward, true, workspace, device);
}

}  // namespace jax_attn::cuda
