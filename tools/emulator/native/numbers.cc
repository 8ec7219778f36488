// The conversions and the exponential.
#include <bit>
#include <cfloat>
#include <cmath>

#include "tools/emulator/native/block.h"

namespace emulator {
namespace {

void require_sm80() {
  if (architecture() < 80) fail("illegal instruction: this conversion needs sm_80");
}

uint16_t to_bf16(float x) {
  const uint32_t bits = std::bit_cast<uint32_t>(x);
  return std::isnan(x) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

}  // namespace

uint16_t to_f16(float x) {
  const uint16_t sign = std::signbit(x) << 15;
  const float size = std::fabs(x);
  if (std::isnan(x)) return 0x7fff;
  if (size >= 65520) return sign | 0x7c00;
  if (size < 0x1p-14f) return sign | static_cast<uint16_t>(std::nearbyint(size * 0x1p24f));
  const uint32_t bits = std::bit_cast<uint32_t>(size) - ((127 - 15) << 23);
  return sign | (bits + 0xfff + (bits >> 13 & 1)) >> 13;
}

float from_f16(uint16_t bits) {
  const uint32_t rest = bits & 0x7fff;
  const float size = rest > 0x7c00    ? NAN
                     : rest == 0x7c00 ? INFINITY
                     : rest < 0x400   ? rest * 0x1p-24f
                                      : std::bit_cast<float>((rest << 13) + ((127 - 15) << 23));
  return bits >> 15 ? -size : size;
}

uint32_t pack_f16(float low, float high) {
  require_sm80();
  return to_f16(low) | uint32_t{to_f16(high)} << 16;
}

uint32_t pack_bf16(float low, float high) {
  require_sm80();
  return to_bf16(low) | uint32_t{to_bf16(high)} << 16;
}

// Ties go away from zero, and from sm_90 on to even. The last 13 bits are undefined, so are spoilt.
uint32_t to_tf32(float x) {
  require_sm80();
  const uint32_t bits = std::bit_cast<uint32_t>(x);
  const uint32_t half = architecture() >= 90 ? 0xfff + (bits >> 13 & 1) : 0x1000;
  return (std::isnan(x) ? 0x7fffffff : bits + half) | 0x1555u;
}

float exp2(float x) {
  const float y = std::exp2(x);
  return y < FLT_MIN ? 0 : y;
}

}  // namespace emulator
