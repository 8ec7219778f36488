#include "common/preconditions.h"

#include <algorithm>
#include <cstdio>
#include <cstring>

namespace jax_attn {
namespace {

std::string_view line_of(std::string_view lines, int32_t number) {
  require(number > 0 && number <= 1 + std::count(lines.begin(), lines.end(), '\n'),
          "a verdict must name one of the messages");
  while (--number > 0) lines.remove_prefix(lines.find('\n') + 1);
  return lines.substr(0, lines.find('\n'));
}

std::string as_float(int32_t bits) {
  float value;
  std::memcpy(&value, &bits, sizeof(value));
  char text[16];
  std::snprintf(text, sizeof(text), "%g", value);
  return text;
}

std::string fill_in(std::string_view pattern, const Verdict& verdict) {
  std::string message(pattern);
  for (const int32_t value : verdict.values) {
    const size_t whole = message.find("{}"), real = message.find("{:g}");
    if (whole < real) message.replace(whole, 2, std::to_string(value));
    if (real < whole) message.replace(real, 4, as_float(value));
  }
  return message;
}

}  // namespace

int64_t count_verdicts(const ffi::AnyBuffer& operand, const ffi::AnyBuffer& result) {
  for (const ffi::AnyBuffer& buffer : {operand, result}) {
    const auto dims = buffer.dimensions();
    require(buffer.element_type() == ffi::S32 && dims.size() > 0 && dims.back() == 4 &&
                buffer.size_bytes() == operand.size_bytes(),
            "the verdicts and their copy must be int32[..., 4]");
  }
  return operand.size_bytes() / sizeof(Verdict);
}

void enforce(const Verdict* verdicts, int64_t count, std::string_view messages) {
  for (const Verdict* verdict = verdicts; verdict < verdicts + count; ++verdict) {
    if (verdict->rule == 0) continue;
    throw std::invalid_argument(fill_in(line_of(messages, verdict->rule), *verdict));
  }
}

}  // namespace jax_attn
