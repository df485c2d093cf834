// Giving the log to a callback.
#include "mori/base/log.h"

#include "capi/boundary.h"

static_assert(MORI_LOG_OFF + static_cast<int>(mori::LogLevel::kWarning) == MORI_LOG_WARNING);
static_assert(MORI_LOG_OFF + static_cast<int>(mori::LogLevel::kInfo) == MORI_LOG_INFO);

mori_status mori_set_log_callback(mori_log_callback callback, void* user, mori_log_level level) {
  return mori::capi::Call([&] {
    MORI_RETURN_IF_ERROR(mori::CheckRange("level", level, MORI_LOG_DEFAULT, MORI_LOG_INFO));
    std::optional<mori::LogLevel> chosen;
    if (level != MORI_LOG_DEFAULT) chosen = static_cast<mori::LogLevel>(level - MORI_LOG_OFF);
    if (callback == nullptr) return mori::SetLogCallback(nullptr, chosen);
    const auto forward = [callback, user](const mori::LogRecord& own) {
      const mori_log_record record{.struct_size = sizeof(record),
                                   .time_ns = absl::ToUnixNanos(own.time),
                                   .level = MORI_LOG_OFF + static_cast<int>(own.level),
                                   .rank = own.rank,
                                   .device = own.device.c_str(),
                                   .message = own.message.c_str(),
                                   .line = own.line.c_str()};
      callback(user, &record);
    };
    return mori::SetLogCallback(forward, chosen);
  });
}
