#include "tools/emulator/native/banks.h"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>

#include "tools/emulator/native/block.h"
#include "tools/emulator/native/machine.h"

namespace emulator {
namespace {

constexpr size_t kBanks = 32, kBankBytes = 4, kSectorBytes = 32;

std::map<std::pair<const void*, int>, int> visits;  // by site and lane

// By site, visit, size and phase.
std::map<std::tuple<const void*, int, size_t, int>, std::vector<size_t>> recorded;

std::map<std::pair<const void*, int>, int> word_visits;
std::set<std::tuple<const void*, int, size_t>> sectors;  // with their sites and visits

}  // namespace

void count_wavefront(const std::vector<size_t>& offsets, size_t bytes) {
  std::set<size_t> words;  // lanes that want the same word share it
  for (size_t offset : offsets) {
    for (size_t byte = offset; byte < offset + bytes; ++byte) words.insert(byte / kBankBytes);
  }
  int depth[kBanks] = {};
  for (size_t word : words) ++depth[word % kBanks];
  const int passes = *std::max_element(depth, depth + kBanks);
  machine.launches.back().wavefronts += passes;
  machine.launches.back().conflicts += passes - 1;
}

void record_access(const void* site, size_t offset, size_t bytes) {
  // A warp's 8-byte accesses go in two phases of 16 lanes, and its 16-byte ones in four of 8.
  const int lane = running->index % kLanes;
  const int phase = static_cast<int>(lane * std::max(bytes, kBankBytes) / (kBanks * kBankBytes));
  recorded[{site, visits[{site, lane}]++, bytes, phase}].push_back(offset);
}

void record_word(const void* site, std::optional<size_t> offset) {
  const int visit = word_visits[{site, running->index % kLanes}]++;
  if (!offset) return;
  Launch& launch = machine.launches.back();
  ++launch.words;
  launch.sectors += sectors.insert({site, visit, *offset / kSectorBytes}).second;
}

void count_recorded_accesses() {
  for (const auto& [key, offsets] : recorded) count_wavefront(offsets, std::get<2>(key));
  recorded.clear();
  visits.clear();
  sectors.clear();
  word_visits.clear();
}

}  // namespace emulator
