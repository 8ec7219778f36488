#include "cuda/ptx.cuh"
#include "tools/emulator/native/planted.h"

namespace emulator {

namespace ptx = jax_attn::cuda::ptx;

__global__ void reverse_tiles(PlantedCall call) {
  const auto has = [&](Bug bug) { return call.bug == bug; };
  const int t = threadIdx.x, first = blockIdx.x * kPlantedTile;
  float* tile = static_cast<float*>(ptx::shared_memory());
  float *in = call.in + first, *out = call.out + (has(Bug::blocks_write_one_place) ? 0 : first);

  if (!(has(Bug::uninitialised_shared) && t == 5)) {
    const int from = 4 * t + has(Bug::misaligned_copy) + 4 * has(Bug::copy_past_operand);
    ptx::copy_async<16>(tile + 4 * t, in + from, 16);
  }
  if (has(Bug::no_wait_before_exit)) return;
  if (!has(Bug::no_wait) && !has(Bug::wait_after_barrier)) ptx::wait_for_copies();

  if (has(Bug::different_barriers) && t >= 32) {
    __syncthreads();
  } else if (!has(Bug::no_barrier_before_reading) && !(has(Bug::barrier_in_branch) && t >= 32)) {
    __syncthreads();
  }
  if (has(Bug::barrier_in_branch)) return;
  if (has(Bug::wait_after_barrier)) ptx::wait_for_copies();
  // A vote keeps a warp in step, and orders no memory.
  if (has(Bug::no_barrier_before_reading) && __all_sync(0xffffffffu, t < 32)) return;

  for (int i = 0; i < 4; ++i) {
    const int at = has(Bug::strided_banks) ? 4 * t + i : t + i * kPlantedThreads;
    if (has(Bug::unwritten_result) && at == 77) continue;
    out[at + has(Bug::write_past_result)] =
        tile[kPlantedTile - 1 - at] + (has(Bug::uninitialised_result) ? out[at] : 0);
  }

  // The rest changes no result.
  uint32_t matrices[4];
  ptx::load_matrices(matrices, tile + 4 * (t % 32) + has(Bug::misaligned_matrix));
  const uint4 vector = *reinterpret_cast<const uint4*>(in + 2 * has(Bug::misaligned_vector));
  float x =
      __uint_as_float(vector.x ^ matrices[0]) + call.in[call.count - !has(Bug::read_past_operand)];
  if (has(Bug::block_reads_anothers_result)) x += call.out[t];
  if (!(has(Bug::shuffle_in_branch) && t % 2)) x = __shfl_xor_sync(0xffffffffu, x, 2);
  if (!has(Bug::no_barrier_before_reuse)) __syncthreads();
  (has(Bug::write_to_operand) ? in : tile)[3 * kPlantedThreads + t + has(Bug::write_past_shared)] =
      x;
}

}  // namespace emulator
