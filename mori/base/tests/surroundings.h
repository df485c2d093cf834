// The environment variables and the log of a test, each for a scope.
#pragma once

#include <cstdlib>
#include <initializer_list>
#include <string>
#include <utility>
#include <vector>

#include "mori/base/log.h"

namespace mori::testing {

// Sets variables that were unset. No other thread may read the environment meanwhile.
// NOLINTBEGIN(concurrency-mt-unsafe)
class ScopedVariables {
 public:
  ScopedVariables(std::initializer_list<std::pair<const char*, const char*>> variables) {
    for (const auto& [name, value] : variables) setenv(names_.emplace_back(name), value, 1);
  }
  ScopedVariables(const ScopedVariables&) = delete;
  ScopedVariables& operator=(const ScopedVariables&) = delete;
  ~ScopedVariables() {
    for (const char* name : names_) unsetenv(name);
  }

 private:
  std::vector<const char*> names_;
};
// NOLINTEND(concurrency-mt-unsafe)

// Keeps what is logged. Read it only while no other thread logs.
struct CapturedLog {
  explicit CapturedLog(LogLevel level = LogLevel::kWarning) {
    SetLogCallback([this](const LogRecord& record) { records.push_back(record); }, level)
        .IgnoreError();
  }
  CapturedLog(const CapturedLog&) = delete;
  CapturedLog& operator=(const CapturedLog&) = delete;
  ~CapturedLog() { SetLogCallback(nullptr).IgnoreError(); }

  // The messages since the last call.
  std::vector<std::string> Take() {
    std::vector<std::string> messages;
    for (LogRecord& record : std::exchange(records, {}))
      messages.push_back(std::move(record.message));
    return messages;
  }

  std::vector<LogRecord> records;
};

}  // namespace mori::testing
