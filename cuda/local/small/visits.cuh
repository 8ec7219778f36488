// The loop over a block's visits. It copies the next one's vectors while this one's are multiplied.
//
// The blocks of a team visit the same head at the same time, and neighbouring teams neighbouring
// heads. So the second-level cache serves what their halos and their lines have in common.
#pragma once

#include "cuda/local/small/halves.cuh"
#include "cuda/local/small/survey.cuh"

namespace jax_attn::cuda::small {

// Starts to copy one chunk of a vector.
JAX_ATTN_DEVICE void fetch_chunk(const Source& array, uint32_t first, int index, int chunk,
                                 void* to) {
  const uint32_t number = index * array.chunks + ptx::opaque(first * array.chunks + chunk);
  start_copy<uint4>(to, reinterpret_cast<const uint4*>(array.base) + number,
                    index != kNoToken && chunk < array.chunks);
}

JAX_ATTN_DEVICE void fetch_statistics(const Call& call, const Visit& visit, uint32_t first,
                                      int index, uint32_t place) {
  start_copy<uint4>(shared_at<QueryStatistics>(visit.stage + call.layout.statistics_at) + place,
                    call.pass.workspace.statistics + (first + index), index != kNoToken);
}

// A thread copies the same chunk of each array, for every slot that falls to it.
template <class C>
JAX_ATTN_DEVICE void fetch_halo(const Call& call, const Survey<C>& survey, const Visit& visit) {
  constexpr int kAtOnce = kThreads / C::kChunks, kBatch = 3;
  const uint32_t chunk = threadIdx.x % C::kChunks, halo = visit.stage + call.layout.halo_at;
  const auto fetch_slot = [&](Slot slot) {
    const uint32_t own = halo + (slot.offset() ^ chunk * kChunkBytes);
    unrolled<C::kHaloArrays>([&](int array) {
      fetch_chunk(call.pass.column_sets[0].arrays[array], visit.first_column, slot.index, chunk,
                  C::in_slot(own, array, 0));
    });
    if (C::kIsKeyGradient && chunk == 0)
      fetch_statistics(call, visit, visit.first_column, slot.index, slot.place());
  };

  // A copy waits for its slot to be read, so several are read at once.
  int s = threadIdx.x / C::kChunks;
#pragma unroll 1
  for (; s < call.layout.halo.count - (kBatch - 1) * kAtOnce; s += kBatch * kAtOnce) {
    Slot slots[kBatch];
    unrolled<kBatch>([&](int i) { slots[i] = survey.slot(s + i * kAtOnce); });
    unrolled<kBatch>([&](int i) { fetch_slot(slots[i]); });
  }
#pragma unroll 1
  for (; s < call.layout.halo.count; s += kAtOnce) fetch_slot(survey.slot(s));
}

// A quad copies the rows that its fragments hold.
template <class C>
JAX_ATTN_DEVICE void fetch_rows(const Pass& pass, const Survey<C>& survey, const Visit& visit) {
  constexpr int kParts = C::kChunks / 4;
  unrolled<C::kRowArrays * kParts>([&](int i) {
    // Adjacent quads take different parts of their rows, and so different banks.
    const int array = i / kParts, chunk = (threadIdx.x + 4 * i) % C::kChunks;
    auto& tile = shared_at<typename C::RowTile>(visit.stage)[array];
    const uint32_t own = ptx::opaque(tile.offset(fragment_row(0), chunk));
    unrolled<Pairs::kRows>([&](int r) {
      fetch_chunk(pass.rows.arrays[array], visit.first_row, survey.indices[r], chunk,
                  tile.at(own, 8 * r, 0));
    });
  });
}

// Starts to fill a stage.
template <class C>
JAX_ATTN_DEVICE void fetch(const Call& call, const Survey<C>& survey, const Visit& visit) {
  const Pass& pass = call.pass;
  const Layout& layout = call.layout;
  fetch_halo(call, survey, visit);
  fetch_rows(pass, survey, visit);

  if (C::kRole == Role::kQueryGradient && threadIdx.x % kLanes < kWarpRows) {
    fetch_statistics(call, visit, visit.first_row, survey.own_index,
                     first_row() + threadIdx.x % kLanes);
  }

  if constexpr (C::kRole == Role::kAv) fetch_weights(call, survey, visit);

  // Under vmap each example may have a table of its own.
  if constexpr (C::kBiased) {
    const float* table = pass.problem.inputs.bias + int64_t{visit.number} * layout.bias_entries;
    float* own = shared_at<float>(visit.stage + layout.bias_at);
#pragma unroll 1
    for (int entry = threadIdx.x; entry < layout.bias_entries; entry += kThreads)
      start_copy<uint32_t>(own + entry, table + entry, true);
  }
}

JAX_ATTN_DEVICE Visit visit_to(const Pass& pass, uint32_t number, uint32_t stage) {
  const Divisor& heads = pass.results.heads;
  const uint32_t tokens_before = number / heads * pass.rows.count, head = number % heads;
  return {number, tokens_before * heads.value() + head,
          tokens_before * static_cast<uint32_t>(pass.problem.kv_heads) + head / pass.group, stage};
}

// Calls `body(visit)` on the whole block for each of its heads, once the stage has arrived.
template <class C, class Body>
JAX_ATTN_DEVICE void for_each_visit(const Call& call, const Survey<C>& survey, Body body) {
  const Pass& pass = call.pass;
  const Layout& layout = call.layout;
  uint32_t number = blockIdx.x / pass.blocks_per_head;
  Visit ready = {};  // with no stage, it stands for none

#pragma unroll 1
  do {
    wait_for_copies();
    // One barrier publishes the stage that is ready and retires the one before it.
    __syncthreads();

    Visit next = {};
    const uint32_t free =
        ready.stage == layout.stages_at[0] ? layout.stages_at[1] : layout.stages_at[0];
    if (number < layout.heads && free) {
      next = visit_to(pass, number, free);
      fetch(call, survey, next);
      number += layout.teams;
    }
    if (ready.stage) body(ready);
    ready = next;
  } while (number < layout.heads || ready.stage);
}

}  // namespace jax_attn::cuda::small
