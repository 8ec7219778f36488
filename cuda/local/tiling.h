// Chooses the shapes of tiles, to multiply as few hidden pairs as possible. Any shape is correct.
// Each search is made once for a problem, and remembered.
#pragma once

#include <optional>

#include "cuda/local/pass.h"

namespace jax_attn::cuda {

struct Tiling {
  TileShape rows, columns;
  int64_t row_tiles;
  double pairs;  // in all the tiles that one head visits
};

// For rows on the grid and the columns in their windows. `rank` passes over so many of the rows'
// best shapes. A tile of keys has at least 2^`key_bits` along the last axis.
Tiling tile_windows(const LocalAttention& problem, const TokenSet& rows, int row_count,
                    const TokenSet& columns, int column_count, int rank, int key_bits);

// For a kernel that holds a tile's whole halo, and gives each warp a box of the tile's rows.
struct HaloTiling {
  TileShape rows, warps, warp_rows;   // the first is the product of the others
  int halo[kAxes], warp_halo[kAxes];  // no tile's and no warp's is longer
  int64_t row_tiles;                  // at most
};

// For as many queries as keys. Gives nothing if every halo has more than `most_tokens`.
std::optional<HaloTiling> tile_halos(const LocalAttention& problem, const TokenSet& rows,
                                     int row_count, int warp_row_count, int most_tokens);

// The shape of `count` tokens that covers a whole set in the fewest tiles.
TileShape tile_whole(const TokenSet& set, int count);

int64_t tile_count(const TokenSet& set, const TileShape& shape);

// How many searches this process has made.
int64_t tiling_searches();

}  // namespace jax_attn::cuda
