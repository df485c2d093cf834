// The encoding of messages: little-endian 64-bit integers and strings with a length before them.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <string>
#include <utility>

#include "mori/base/status.h"

namespace mori {

static_assert(std::endian::native == std::endian::little);

class WireWriter {
 public:
  WireWriter& Int(int64_t value) {
    bytes_.append(reinterpret_cast<const char*>(&value), sizeof(value));
    return *this;
  }
  WireWriter& String(absl::string_view value) {
    Int(std::ssize(value));
    bytes_.append(value.data(), value.size());
    return *this;
  }
  WireWriter& Error(const RankError& error) {
    return Int(static_cast<int>(error.code)).Int(error.rank).String(error.message);
  }
  std::string Take() { return std::move(bytes_); }

 private:
  std::string bytes_;
};

// A read past the end or out of range gives the lowest valid value, and makes Finish() fail.
class WireReader {
 public:
  explicit WireReader(absl::string_view bytes) : rest_(bytes) {}

  template <class T = int64_t>
  T Int(T low, T high) {
    int64_t value = low;
    if (rest_.size() >= sizeof(value)) {
      std::memcpy(&value, rest_.data(), sizeof(value));
      rest_.remove_prefix(sizeof(value));
      if (value >= low && value <= high) return static_cast<T>(value);
    }
    ok_ = false;
    return low;
  }
  int64_t Int() { return Int<int64_t>(INT64_MIN, INT64_MAX); }

  std::string String() {
    const size_t size = Int<int64_t>(0, std::ssize(rest_) - int64_t{sizeof(int64_t)});
    std::string value(rest_.substr(0, size));
    rest_.remove_prefix(size);
    return value;
  }

  RankError Error() {
    constexpr int kLastCode = static_cast<int>(absl::StatusCode::kUnauthenticated);
    return {static_cast<absl::StatusCode>(Int(0, kLastCode)), Int(-1, INT32_MAX), String()};
  }

  // Fails unless every read was valid and the whole message has been read.
  absl::Status Finish(absl::string_view what) const {
    if (ok_ && rest_.empty()) return absl::OkStatus();
    return InvalidArgument(what, " is malformed or cut short");
  }

 private:
  absl::string_view rest_;
  bool ok_ = true;
};

}  // namespace mori
