#include "capi/arguments.h"

#include <algorithm>
#include <cstring>

namespace mori::capi {
namespace {

constexpr int64_t kMostBytes = int64_t{1} << 48;
// No struct will ever be this long, so a larger struct_size is one that the caller has not set.
constexpr uint64_t kLongestStruct = 1024;
constexpr uint64_t kWord = sizeof(uint64_t);
constexpr int64_t kLongestArray = int64_t{1} << 24;

bool IsStructSize(uint64_t size) {
  return size >= kWord && size <= kLongestStruct && size % kWord == 0;
}

absl::Status CopyKnown(const char* name, const void* given, uint64_t size, void* own,
                       uint64_t known) {
  for (uint64_t at = known; at < size; ++at) {
    if (static_cast<const char*>(given)[at] == 0) continue;
    return InvalidArgument(name, " sets byte ", at, ", but mori " MORI_VERSION " knows only ",
                           known, " bytes of it");
  }
  std::memcpy(own, given, std::min(size, known));
  return absl::OkStatus();
}

absl::StatusOr<uint64_t> StructSize(const char* name, const void* given) {
  if (given == nullptr) return InvalidArgument(name, " is null");
  uint64_t size = 0;
  std::memcpy(&size, given, kWord);
  if (IsStructSize(size)) return size;
  return InvalidArgument(name, "->struct_size is ", size, ", but must be the size of the struct");
}

}  // namespace

absl::Status RefuseHandle(const char* name, bool is_null) {
  return is_null ? InvalidArgument(name, " is null") : Origin::Refuse(name);
}

absl::Status CheckBuffer(const char* name, Bytes buffer) {
  if (buffer.bytes < 0 || buffer.bytes > kMostBytes)
    return InvalidArgument(name, " has ", buffer.bytes, " bytes, but must have from 0 to 2^48");
  if (buffer.data != nullptr || buffer.empty()) return absl::OkStatus();
  return InvalidArgument(name, " is null, but has ", buffer.bytes, " bytes");
}

absl::Status CheckSize(const char* name, Bytes buffer, int64_t bytes) {
  if (buffer.bytes == bytes) return CheckBuffer(name, buffer);
  return InvalidArgument(name, " has ", buffer.bytes, " bytes, but must have ", bytes);
}

absl::Status CheckRoom(const char* name, Bytes buffer, int64_t bytes) {
  if (buffer.bytes >= bytes) return CheckBuffer(name, buffer);
  return InvalidArgument(name, " has ", buffer.bytes, " bytes, but needs ", bytes);
}

absl::StatusOr<int64_t> CountOf(const char* name, Bytes buffer, int64_t each, const char* things) {
  MORI_RETURN_IF_ERROR(CheckBuffer(name, buffer));
  if (buffer.bytes % each == 0) return buffer.bytes / each;
  return InvalidArgument(name, " has ", buffer.bytes, " bytes, which is no whole number of ",
                         things, " of ", each);
}

absl::Status CheckFlags(uint64_t flags, uint64_t known) {
  if ((flags & ~known) == 0) return absl::OkStatus();
  return InvalidArgument("flags has the bits 0x", absl::Hex(flags & ~known),
                         ", which mori " MORI_VERSION " does not know");
}

absl::Status CopyIn(const char* name, const void* given, void* own, uint64_t known) {
  MORI_ASSIGN_OR_RETURN(const uint64_t size, StructSize(name, given));
  return CopyKnown(name, given, size, own, known);
}

absl::Status CopyOut(const char* name, const void* own, uint64_t known, void* wanted) {
  MORI_ASSIGN_OR_RETURN(const uint64_t size, StructSize(name, wanted));
  char* const fields = static_cast<char*>(wanted) + kWord;
  std::memset(fields, 0, size - kWord);
  std::memcpy(fields, static_cast<const char*>(own) + kWord, std::min(size, known) - kWord);
  return absl::OkStatus();
}

absl::Status CheckArray(const char* name, const void* array, int64_t length, int64_t each) {
  MORI_RETURN_IF_ERROR(CheckRange("length", length, 0, kLongestArray));
  if (!IsStructSize(each))
    return InvalidArgument("each is ", each, ", but must be the size of the struct");
  return array != nullptr || length == 0 ? absl::OkStatus() : InvalidArgument(name, " is null");
}

absl::Status CopyElementIn(const char* name, const void* array, int64_t index, int64_t each,
                           void* own, int64_t known) {
  return CopyKnown(name, static_cast<const char*>(array) + index * each, each, own, known);
}

void CopyElementOut(const void* own, int64_t known, void* array, int64_t index, int64_t each) {
  char* const element = static_cast<char*>(array) + index * each;
  std::memcpy(element, own, std::min(each, known));
  if (each > known) std::memset(element + known, 0, each - known);
}

}  // namespace mori::capi
