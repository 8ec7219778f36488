#include "tests/standalone/request.h"

#include <cstdio>
#include <cstdlib>

namespace standalone {
namespace {

void read(void* to, size_t bytes) {
  if (bytes > 0 && std::fread(to, bytes, 1, stdin) != 1) std::abort();
}

int64_t read_number() {
  int64_t number;
  read(&number, sizeof(number));
  return number;
}

template <class Sequence>
Sequence read_sequence() {
  Sequence items(read_number() / sizeof(typename Sequence::value_type), 0);
  read(items.data(), items.size() * sizeof(items[0]));
  return items;
}

}  // namespace

Request::Request()
    : target(read_sequence<std::string>()),
      instruction_set(read_sequence<std::string>()),
      threads(read_number()),
      fails_allocations(read_number()) {
  std::vector<Bytes*> operands;
  frame.struct_size = XLA_FFI_CallFrame_STRUCT_SIZE;
  frame.stage = XLA_FFI_ExecutionStage_EXECUTE;
  frame.args = read_buffers<XLA_FFI_Args>(XLA_FFI_ArgType_BUFFER, operands);
  frame.rets = read_buffers<XLA_FFI_Rets>(XLA_FFI_RetType_BUFFER, results);
  frame.attrs = read_attributes();
}

template <class List, class Type>
List Request::read_buffers(Type type, std::vector<Bytes*>& contents) {
  const int64_t count = read_number();
  auto& buffers = *keep(std::vector<void*>());
  for (int64_t i = 0; i < count; ++i) {
    const auto dtype = XLA_FFI_DataType(read_number());
    auto& dims = *keep(read_sequence<std::vector<int64_t>>());
    contents.push_back(keep(read_sequence<Bytes>()));
    buffers.push_back(
        keep(XLA_FFI_Buffer{XLA_FFI_Buffer_STRUCT_SIZE, nullptr, dtype, contents.back()->data(),
                            int64_t(dims.size()), dims.data()}));
  }
  return {sizeof(List), nullptr, count, keep(std::vector<Type>(count, type))->data(),
          buffers.data()};
}

XLA_FFI_Attrs Request::read_attributes() {
  const int64_t count = read_number();
  auto& types = *keep(std::vector<XLA_FFI_AttrType>());
  auto& names = *keep(std::vector<XLA_FFI_ByteSpan*>());
  auto& values = *keep(std::vector<void*>());
  for (int64_t i = 0; i < count; ++i) {
    const std::string& name = *keep(read_sequence<std::string>());
    names.push_back(keep(XLA_FFI_ByteSpan{name.data(), name.size()}));
    types.push_back(XLA_FFI_AttrType(read_number()));
    if (types.back() == XLA_FFI_AttrType_DICTIONARY) {
      values.push_back(keep(read_attributes()));
      continue;
    }
    if (types.back() == XLA_FFI_AttrType_STRING) {
      const std::string& text = *keep(read_sequence<std::string>());
      values.push_back(keep(XLA_FFI_ByteSpan{text.data(), text.size()}));
      continue;
    }
    const auto dtype = XLA_FFI_DataType(read_number());
    auto dims = read_sequence<std::vector<int64_t>>();
    void* data = keep(read_sequence<Bytes>())->data();
    if (types.back() == XLA_FFI_AttrType_SCALAR) {
      values.push_back(keep(XLA_FFI_Scalar{dtype, data}));
    } else {
      values.push_back(keep(XLA_FFI_Array{dtype, size_t(dims[0]), data}));
    }
  }
  return {XLA_FFI_Attrs_STRUCT_SIZE, nullptr, count, types.data(), names.data(), values.data()};
}

}  // namespace standalone
