// Counts passes through shared memory's 32 banks of 4 bytes, and global memory's sectors of 32.
#pragma once

#include <cstddef>
#include <optional>
#include <vector>

namespace emulator {

// Lanes that run together, each reaching `bytes` from its offset.
void count_wavefront(const std::vector<size_t>& offsets, size_t bytes);

// Lanes run one after another here, so their accesses are recorded, and then matched up: the n-th
// that each lane made at one site count as one instruction.
void record_access(const void* site, size_t offset, size_t bytes);
// In a buffer of global memory. A lane that moves nothing has no `offset`, and still takes its
// turn.
void record_word(const void* site, std::optional<size_t> offset);
void count_recorded_accesses();

}  // namespace emulator
