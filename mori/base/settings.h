// The only place that reads the environment. docs/settings.md lists the variables.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "mori/base/address.h"
#include "mori/base/deadline.h"

namespace mori {

enum class LogLevel : uint8_t { kOff, kWarning, kInfo };

// What holds for any communicator, however it was started.
struct Settings {
  absl::Duration timeout = kDefaultTimeout;
  LogLevel log = LogLevel::kWarning;
};

// This process's place in a job that a launcher started.
struct JobSettings {
  int rank = 0;
  int size = 1;
  int local_rank = 0;
  Address address;  // where rank 0 listens; set if size > 1, as is the token
  std::string token;
};

// An empty variable counts as unset. An error names the variable and its value.
absl::StatusOr<Settings> ReadSettings();

// Empty if no launcher started this process.
absl::StatusOr<std::optional<JobSettings>> ReadJobSettings();

}  // namespace mori
