// Checks what a C caller has passed: pointers, sizes, constants and structs of any version.
#pragma once

#include <cstdint>
#include <string>

#include "capi/mori.h"
#include "mori/base/counters.h"
#include "mori/base/dtype.h"
#include "mori/base/fork.h"
#include "mori/base/status.h"

// Refuses a null pointer, and a handle that a forked child has inherited.
#define MORI_REQUIRE(pointer)                                     \
  if ((pointer) == nullptr || ::mori::capi::IsInherited(pointer)) \
  return ::mori::capi::RefuseHandle(#pointer, (pointer) == nullptr)

namespace mori::capi {

// Whether a forked child has inherited `handle`. Only handles with a member `origin` are checked: a
// child can use the others.
template <class T>
bool IsInherited([[maybe_unused]] T* handle) {
  if constexpr (requires { handle->origin; })
    return handle != nullptr && handle->origin.inherited();
  return false;
}
[[gnu::cold]] absl::Status RefuseHandle(const char* name, bool is_null);

struct Bytes {
  // NOLINTBEGIN(google-explicit-constructor)
  Bytes(mori_const_buffer buffer) : data(buffer.data), bytes(buffer.bytes) {}
  Bytes(mori_buffer buffer) : data(buffer.data), bytes(buffer.bytes) {}
  // NOLINTEND(google-explicit-constructor)

  bool empty() const { return bytes == 0; }

  const void* data;
  int64_t bytes;
};

absl::Status CheckBuffer(const char* name, Bytes buffer);
// Refuses a buffer that has not exactly `bytes` bytes.
absl::Status CheckSize(const char* name, Bytes buffer, int64_t bytes);
// Refuses a buffer that has fewer than `bytes` bytes.
absl::Status CheckRoom(const char* name, Bytes buffer, int64_t bytes);
// How many `things` of `each` bytes `buffer` holds. Refuses a buffer with a remainder.
absl::StatusOr<int64_t> CountOf(const char* name, Bytes buffer, int64_t each, const char* things);

inline mori_const_buffer BufferOf(const std::string& bytes) {
  return {bytes.data(), std::ssize(bytes)};
}

inline absl::StatusOr<absl::string_view> ViewOf(const char* name, mori_const_buffer buffer) {
  MORI_RETURN_IF_ERROR(CheckBuffer(name, buffer));
  return absl::string_view(static_cast<const char*>(buffer.data), buffer.bytes);
}

absl::Status CheckFlags(uint64_t flags, uint64_t known);

inline absl::Status CheckStream(void* stream) {
  if (stream != MORI_BLOCKING) return absl::OkStatus();
  return InvalidArgument("stream is MORI_BLOCKING, which only the SHMEM calls take");
}

// Converts a C constant, from `first` to `last`, to its enumerator. The C constants have the values
// of the C++ enumerators.
template <class Enum>
absl::StatusOr<Enum> ConstantOf(const char* name, int32_t value, Enum last, int32_t first = 1) {
  if (value >= first && value <= static_cast<int32_t>(last)) return static_cast<Enum>(value);
  return InvalidArgument(name, " is ", value, ", which is none of its constants");
}
inline absl::StatusOr<DType> DTypeOf(const char* name, mori_dtype dtype) {
  return ConstantOf(name, dtype, DType::kFloat64);
}
inline absl::StatusOr<DType> DTypeOr(const char* name, mori_dtype dtype, DType otherwise) {
  return dtype == 0 ? otherwise : DTypeOf(name, dtype);
}

// Copies the caller's version of a struct into the library's, which has `known` bytes. Refuses a
// struct that sets a byte beyond those.
absl::Status CopyIn(const char* name, const void* given, void* own, uint64_t known);
// Copies the library's version of a struct, which has `known` bytes, into the caller's. Fields that
// the library does not know get zeros.
absl::Status CopyOut(const char* name, const void* own, uint64_t known, void* wanted);

// Checks a caller's array of structs. Its elements have `each` bytes and no struct_size.
absl::Status CheckArray(const char* name, const void* array, int64_t length, int64_t each);
// CopyIn() for one element of an array that has passed CheckArray().
absl::Status CopyElementIn(const char* name, const void* array, int64_t index, int64_t each,
                           void* own, int64_t known);
// CopyOut() for one element of an array that has passed CheckArray().
void CopyElementOut(const void* own, int64_t known, void* array, int64_t index, int64_t each);

template <class Struct>
absl::StatusOr<Struct> Read(const char* name, const Struct* given) {
  Struct own{};
  MORI_RETURN_IF_ERROR(CopyIn(name, given, &own, sizeof(own)));
  return own;
}
template <class Struct>
absl::StatusOr<Struct> ReadOrDefaults(const char* name, const Struct* given) {
  return given == nullptr ? Struct{} : Read(name, given);
}
template <class Struct>
absl::Status Write(const char* name, const Struct& own, Struct* wanted) {
  return CopyOut(name, &own, sizeof(own), wanted);
}

inline absl::Status WriteCounters(const absl::StatusOr<PeerCounters>& own, mori_counters* wanted) {
  MORI_RETURN_IF_ERROR(own.status());
  return Write(
      "counters",
      mori_counters{0, own->operations, own->bytes, own->network_bytes, own->retries, own->wait_ns},
      wanted);
}

}  // namespace mori::capi
