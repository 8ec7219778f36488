// Takes a block's tiles past all its panels, for the passes that sum over each query's keys.
#pragma once

#include "cpu/local/isolation.h"

namespace jax_attn::cpu::JAX_ATTN_ISA {

// `Pass` derives from this. It gives each tile a state, whose `sums` are [value_dim, lanes], and
// has the steps that `try_block` calls.
template <class Pass>
class BlockSweep {
 public:
  void run(const Block& block) {
    tiles_.assign(p_, block);
    lanes_ = tiles_.lanes();
    for (bool isolates : {false, true}) {
      isolates_ = isolates;
      if (try_block(block)) return;
    }
  }

 protected:
  BlockSweep(const LocalAttention& p, const Plan& plan, Formats formats)
      : p_(p),
        formats_(formats),
        rows_(kWideTile * padded(greater(p.head_dim, p.value_dim))),
        plan_(plan),
        panels_(p, formats, false) {}

  const LocalAttention& p_;
  const Formats formats_;
  Tiles tiles_;
  int lanes_ = 0;
  bool isolates_ = false;
  Prefetcher prefetcher_;
  Scratch rows_;

 private:
  // Gives up at a result that is not finite, unless it isolates already.
  bool try_block(const Block& block) {
    Pass& pass = static_cast<Pass&>(*this);
    // With one round a tile is finished at once, and all can share one state that stays cached.
    const bool shared = block.rounds == 1;
    states_.reserve(pass.state_size() * (shared ? 1 : tiles_.size()));

    for (int64_t round = 0; round < block.rounds; ++round) {
      panels_.assign(plan_, block, tiles_, round);
      for (int i = 0; i < panels_.size(); ++i) pass.prepare(block, panels_[i]);
      for (int64_t t = 0; t < tiles_.size(); ++t) {
        const Tile& tile = tiles_[t];
        const auto state = pass.state_at(states_.data() + (shared ? 0 : t) * pass.state_size());
        prefetcher_.restart();
        if (round == 0 && t + 1 < tiles_.size()) pass.prefetch(block, tiles_[t + 1]);
        if (tile.real) {
          if (round == 0) pass.begin(block, tile, state);
          for (int i = 0; i < panels_.size(); ++i) pass.attend(block, tile, panels_[i], state);
        }
        if (round < block.rounds - 1) continue;
        const int64_t sums = padded(p_.value_dim) * lanes_;
        if (tile.real && !isolates_ && !is_finite(state.sums, sums)) return false;
        pass.finish(tile, state);
      }
    }
    return true;
  }

  const Plan& plan_;
  RoundPanels panels_;
  Scratch states_;
};

}  // namespace jax_attn::cpu::JAX_ATTN_ISA
