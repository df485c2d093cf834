// A parser under test. Its function takes any bytes, and aborts if a promise is broken.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace mori::testing {

struct FuzzTarget {
  // Gives whether the parser has accepted the input.
  bool (*run)(const std::string& input);
  // Valid inputs to start from.
  std::vector<std::string> (*seeds)();
};

inline std::map<std::string, FuzzTarget>& FuzzTargets() {
  static auto* const kTargets = new std::map<std::string, FuzzTarget>;
  return *kTargets;
}

inline bool AddFuzzTargets(std::map<std::string, FuzzTarget> targets) {
  FuzzTargets().merge(targets);
  return true;
}

inline void Require(bool promise, absl::string_view what) {
  if (promise) return;
  std::fprintf(stderr, "a promise is broken: %s\n", std::string(what).c_str());
  std::abort();
}

// Returns whether `status` is OK. Requires that a refusal has a message, and that no byte of the
// input reaches the message as a control character.
inline bool Accepted(const absl::Status& status) {
  Require(status.ok() || !status.message().empty(), "an error has a message");
  for (const unsigned char c : status.message())
    Require(c >= ' ' && c != 0x7f, "an error is one line of text");
  return status.ok();
}
template <class T>
bool Accepted(const absl::StatusOr<T>& result) {
  return Accepted(result.status());
}

template <class T>
std::string BytesOf(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof(value)};
}

}  // namespace mori::testing
