#include "tools/emulator/native/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <vector>

#include "tools/emulator/native/banks.h"
#include "tools/emulator/native/block.h"
#include "tools/emulator/native/machine.h"
#include "tools/emulator/native/readers.h"
#include "tools/emulator/native/wgmma.h"

// The linker's names for the ends of this library, which holds the kernels' constants.
extern "C" __attribute__((visibility("hidden"))) const char __ehdr_start[], _edata[];

namespace emulator {
namespace {

constexpr size_t kCellBytes = 2;
constexpr Time kNever = 0;

struct Cell {
  Time written, read;
  Readers::List readers;  // void if `read` is before `readers_since`
  Agent writer;

  Event write() const { return {written, writer}; }
  bool operator==(const Cell& other) const { return std::memcmp(this, &other, sizeof(Cell)) == 0; }
};

struct Unmap {
  size_t bytes;
  void operator()(Cell* cells) const { munmap(cells, bytes); }
};

// Pages are zero, and take no memory until they are touched.
std::unique_ptr<Cell[], Unmap> make_shadow(size_t bytes) {
  const size_t size = (bytes / kCellBytes + 1) * sizeof(Cell);
  void* pages = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED) throw std::bad_alloc();
  return {static_cast<Cell*>(pages), Unmap{size}};
}

struct Region {
  std::string name;
  const char* data;
  size_t bytes;
  std::unique_ptr<Cell[], Unmap> cells;  // null for an operand

  size_t offset(const void* address) const {
    return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(data);
  }
  bool holds(const void* address, size_t size) const {
    return offset(address) < bytes && size <= bytes - offset(address);
  }
  Cell* cell(const void* address) const { return &cells[offset(address) / kCellBytes]; }
};

constexpr size_t kMostShared = 256 * 1024;
constexpr uint32_t kFirstSharedAddress = 1024;  // the system keeps what lies before
alignas(1024) char shared_bytes[kMostShared];
Region shared = {"shared memory", shared_bytes, 0, make_shadow(kMostShared)};
std::vector<Region> buffers;
Time launch_start, block_start;

Readers readers;
Time readers_since;
// Such a read outlasts a barrier, unless it is awaited. By thread, the latest.
std::vector<Time> copies_from_results;

Region* find_buffer(const void* address, size_t bytes) {
  for (Region& buffer : buffers) {
    if (buffer.holds(address, bytes)) return &buffer;
  }
  return nullptr;
}

[[noreturn, gnu::noinline]] void report(const char* fault, const Region& region,
                                        const void* address, const char* detail = "") {
  fail(std::string(fault) + " at byte " + std::to_string(region.offset(address)) + " of " +
       region.name + detail);
}

// For an `earlier` access that does not happen before the running thread's.
[[noreturn, gnu::noinline]] void report_race(Event earlier, const Region& region,
                                             const void* address) {
  if (earlier.agent == unknown_agent()) report("ordinary access to an mbarrier", region, address);
  const int thread = thread_of(earlier.agent);
  const Kind kind = kind_of(earlier.agent);
  const bool is_pending = kind == Kind::kCopies && !knows(thread, earlier);
  const std::string other = (kind == Kind::kProducts ? ", with a wgmma of warp "
                             : kind == Kind::kCopies ? ", with a copy of thread "
                                                     : ", with thread ") +
                            std::to_string(thread);
  report(is_pending ? "missing wait for a copy" : "race within a block", region, address,
         other.c_str());
}

// Calls `body` for each cell but those that are like the one before, which then follow that one.
// The cells of one access are mostly alike.
template <class Body>
void for_distinct_cells(Cell* cell, size_t bytes, Body body) {
  for (Cell* const end = cell + (bytes + 1) / kCellBytes; cell != end;) {
    const Cell before = *cell;
    Cell after = before;
    body(after);
    do *cell++ = after;
    while (cell != end && *cell == before);
  }
}

void note_read(Cell& cell, Agent agent) {
  cell.readers =
      readers.with(cell.read >= readers_since ? cell.readers : Readers::kEmpty, {now, agent});
  cell.read = now;
}

void check_cells(const Region& region, const void* address, size_t bytes, Access access,
                 Kind kind) {
  const int self = running->index;
  const Agent agent = agent_of(self, kind);
  // Each block has its own shared memory, so what earlier blocks did there never happened.
  const Time contested_since = &region == &shared ? block_start : launch_start;
  const Time valid_since = &region == &shared ? block_start : kNever + 1;
  const auto is_other_blocks = [&](Time when) {
    return contested_since <= when && when < block_start;
  };

  for_distinct_cells(region.cell(address), bytes, [&](Cell& cell) {
    if (is_other_blocks(cell.written)) report("race between blocks", region, address);
    if (cell.written >= block_start && !knows(self, cell.write())) {
      report_race(cell.write(), region, address);
    }
    if (access == Access::kWrite) {
      if (is_other_blocks(cell.read)) report("race between blocks", region, address);
      const Event* read =
          cell.read >= readers_since ? readers.find_unknown(cell.readers, self) : nullptr;
      if (read) report_race(*read, region, address);
      cell = {now, kNever, Readers::kEmpty, agent};
    } else if (cell.written < valid_since) {
      report("uninitialised read", region, address);
    } else if (!is_other_blocks(cell.read)) {
      note_read(cell, agent);
    }
  });
}

void check_in_region(const Region& region, const void* address, size_t bytes, size_t alignment,
                     Access access, Kind kind, const void* site) {
  if (reinterpret_cast<uintptr_t>(address) % alignment)
    report("misaligned access", region, address);
  if (&region != &shared) {
    Launch& launch = machine.launches.back();
    (access == Access::kRead ? launch.bytes_read : launch.bytes_written) += bytes;
    if (site && bytes == 4 && machine.settings.counts_conflicts) {
      record_word(site, region.offset(address));
    }
  } else if (site && machine.settings.counts_conflicts) {
    record_access(site, shared.offset(address), bytes);
  }
  if (region.cells) {
    check_cells(region, address, bytes, access, kind);
  } else if (access == Access::kWrite) {
    report("write to an operand", region, address);
  }
}

void forget_readers() {
  readers.clear();
  readers_since = now;
  copies_from_results.assign(block_threads, kNever);
}

constexpr size_t kAsyncBytes = 16;

char* at_shared_address(uint32_t address) {
  char* const pointer = shared_bytes + (address - kFirstSharedAddress) % kMostShared;
  if (!shared.holds(pointer, kAsyncBytes)) fail("out-of-bounds read by wgmma");
  return pointer;
}

}  // namespace

void add_buffer(std::string name, void* data, size_t bytes, bool is_result) {
  buffers.push_back({std::move(name), static_cast<char*>(data), bytes, {}});
  if (is_result) buffers.back().cells = make_shadow(bytes);
}

// Time starts again, so that it never wraps.
void forget_buffers() {
  buffers.clear();
  shared.cells = make_shadow(kMostShared);
  now = kNever + 1;
}

bool is_wholly_written(const void* result) {
  const Region* region = find_buffer(result, 1);
  return !region ||
         std::none_of(region->cell(result), region->cell(result) + region->bytes / kCellBytes,
                      [](const Cell& cell) { return cell.written == kNever; });
}

bool mark_written(void* data, size_t bytes) {
  const Region* region = find_buffer(data, bytes);
  if (!region || !region->cells) return false;
  std::for_each_n(region->cell(data), bytes / kCellBytes, [](Cell& cell) { cell.written = now; });
  return true;
}

void begin_launch(size_t bytes) {
  launch_start = ++now;
  shared.bytes = bytes;
}

void begin_block() {
  block_start = ++now;
  forget_readers();
}

void pass_barrier() {
  ++machine.launches.back().barriers;
  for (int thread = 0; thread < block_threads; ++thread) {
    if (!knows(thread, {copies_from_results[thread], agent_of(thread, Kind::kCopies)})) return;
  }
  forget_readers();
}

void* shared_memory() { return shared_bytes; }
uint32_t shared_address(const void* pointer) {
  return shared.offset(pointer) + kFirstSharedAddress;
}

[[gnu::flatten]] void check_access(const void* address, size_t bytes, size_t alignment,
                                   Access access, const void* site) {
  if (is_on_a_stack(address)) return wgmma::check_register_access(address, bytes);
  const Region* region = shared.holds(address, bytes) ? &shared : find_buffer(address, bytes);
  if (!region) {
    const bool is_constant =
        (__ehdr_start <= address && address < _edata) || address == &grid_extent;
    if (is_constant && access == Access::kRead) return;
    fail(access == Access::kRead ? "out-of-bounds read" : "out-of-bounds write");
  }
  check_in_region(*region, address, bytes, alignment, access, Kind::kAccesses, site);
}

void check_copy(const void* to, const void* from, int bytes, int read_bytes, const void* site) {
  if (!shared.holds(to, bytes)) fail("out-of-bounds address in shared memory");
  check_in_region(shared, to, bytes, bytes, Access::kWrite, Kind::kCopies, site);
  if (read_bytes < 0 || read_bytes > bytes) fail("a copy that reads more than it writes");
  if (read_bytes == 0 && machine.settings.counts_conflicts) record_word(site, {});
  if (read_bytes == 0) return;
  const Region* source = find_buffer(from, read_bytes);
  if (!source) fail("out-of-bounds read by a copy");
  check_in_region(*source, from, read_bytes, bytes, Access::kRead, Kind::kCopies, site);
  if (source->cells) copies_from_results[running->index] = now;
}

void reserve_for_mbarrier(const uint64_t* address) {
  check_cells(shared, address, sizeof(*address), Access::kWrite, Kind::kAccesses);
  std::for_each_n(shared.cell(address), sizeof(*address) / kCellBytes,
                  [](Cell& cell) { cell.writer = unknown_agent(); });
}

bool is_shared(const void* address, size_t bytes) { return shared.holds(address, bytes); }
size_t shared_offset(const void* address) { return shared.offset(address); }

void check_is_shared(const void* address) {
  if (!shared.holds(address, 1)) fail("out-of-bounds address in shared memory");
}

void move_vector(void* to, const void* from, int bytes) {
  check_access(from, bytes, bytes, Access::kRead, __builtin_return_address(0));
  check_access(to, bytes, bytes, Access::kWrite, __builtin_return_address(0));
  std::memmove(to, from, bytes);
}

void move_if(bool is_wanted, float* to, const float* from) {
  const void* site = __builtin_return_address(0);
  if (!is_wanted) {
    if (machine.settings.counts_conflicts) record_word(site, {});
    return;
  }
  check_access(from, sizeof(float), sizeof(float), Access::kRead, site);
  check_access(to, sizeof(float), sizeof(float), Access::kWrite, site);
  *to = *from;
}

void fence_shared() {
  if (architecture() < 90) fail("illegal instruction: fence.proxy.async needs sm_90");
  fence_proxy(running->index);
}

void start_async_read(uint32_t address, const Clock& fenced, void* to) {
  const char* const from = at_shared_address(address);
  std::for_each_n(shared.cell(from), kAsyncBytes / kCellBytes, [&](const Cell& cell) {
    if (cell.written < block_start) report("uninitialised read", shared, from);
    if (cell.written <= fenced[cell.writer]) return;
    for (int lane = 0; lane < kLanes; ++lane) {
      if (!knows(running->index + lane, cell.write())) report_race(cell.write(), shared, from);
    }
    report("missing fence.proxy.async after the write", shared, from);
  });
  std::memcpy(to, from, kAsyncBytes);
}

void finish_async_read(uint32_t address, Time since) {
  const char* const from = at_shared_address(address);
  const Agent agent = agent_of(running->index, Kind::kProducts);
  for_distinct_cells(shared.cell(from), kAsyncBytes, [&](Cell& cell) {
    if (cell.written >= since) report("a wgmma tile is overwritten in flight", shared, from);
    note_read(cell, agent);
  });
}

}  // namespace emulator
