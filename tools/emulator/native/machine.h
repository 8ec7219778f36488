// The emulated device, and the record of what ran on it.
#pragma once

#include <cuda_runtime.h>

#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

namespace emulator {

struct Settings {
  int architecture;       // of the chip
  int code_architecture;  // of the code that it runs; 0 if the build has none for it
  int multiprocessors, block_shared, reserved_shared;
  bool counts_conflicts;  // and sectors

  // Runs only so many blocks from the end of each grid, for problems too large to run whole.
  // Results are then incomplete, and are not checked for that.
  std::optional<int64_t> last_blocks;

  // The call into CUDA, counted from 0, that fails.
  std::optional<int> failing_call;

  // Its wgmma reads tiles otherwise than the kernels expect, and says nothing.
  bool misreads_descriptors;
};

struct Launch {
  std::string kernel;
  int64_t blocks = 0;
  int threads = 0, shared_bytes = 0;
  std::vector<int> row_tile, column_tile;  // of a tiled kernel's first column set
  std::vector<int> warp_rows, warp_halo;   // for small windows, whose column tile is the halo
  int parts = 1;
  bool was_loaded = false;  // ahead of the launch

  int64_t multiply_adds = 0, barriers = 0, bytes_read = 0, bytes_written = 0;
  // Passes through shared memory's banks, and those of them that a conflict caused.
  int64_t wavefronts = 0, conflicts = 0;
  // Accesses to single words of global memory, and the sectors that a warp's instructions reach
  // with them. At best eight words share a sector.
  int64_t words = 0, sectors = 0;
};

// What a handler has put on XLA's stream.
struct Graph {
  bool is_captured = true;  // unless the handler has not offered to join graphs
  std::vector<std::function<std::string()>> nodes;  // each runs, and gives its fault or nothing
  std::string refusal;                              // why the capture is void, if it is
};

struct Machine {
  std::mutex mutex;  // held for a whole custom call
  Settings settings = {};
  std::vector<Launch> launches;
  std::map<const void*, int> shared_allowances;
  std::set<const void*> loaded;
  int calls = 0;
  // Handlers remember what they learn of a device, so each configuration is a new one.
  int ordinal = 0;
  Graph graph;

  cudaStream_t stream() { return reinterpret_cast<cudaStream_t>(this); }
};

extern Machine machine;

}  // namespace emulator
