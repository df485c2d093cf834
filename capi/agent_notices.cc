// Notifications, and news of lost peers.
#include <vector>

#include "capi/agent.h"

using mori::capi::BufferOf;
using mori::capi::Call;
using mori::capi::CallAndWait;
using mori::capi::ViewOf;

struct mori_notices {
  struct Notice {
    std::string peer;
    std::string message;
    mori_status status;
  };
  std::vector<Notice> all;
};

namespace {

mori_notices::Notice NoticeOf(mori::Notification& taken) {
  return {std::move(taken.peer), std::move(taken.message), MORI_OK};
}

mori_notices::Notice NoticeOf(mori::LostPeer& taken) {
  return {std::move(taken.peer), std::string(taken.reason.message()),
          mori::capi::CodeOf(taken.reason.code())};
}

template <class Method>
mori_status Take(mori_agent* agent, Method take, int64_t timeout_ms, mori_notices** notices,
                 int64_t* count) {
  return CallAndWait([&] {
    MORI_REQUIRE(agent);
    MORI_REQUIRE(notices);
    MORI_REQUIRE(count);
    MORI_ASSIGN_OR_RETURN(auto taken, (agent->agent.*take)(absl::Milliseconds(timeout_ms)));
    std::vector<mori_notices::Notice> all;
    all.reserve(taken.size());
    for (auto& each : taken) all.push_back(NoticeOf(each));
    *notices = taken.empty() ? nullptr : new mori_notices{std::move(all)};
    *count = std::ssize(taken);
    return absl::OkStatus();
  });
}

}  // namespace

mori_status mori_agent_notify(mori_agent* agent, mori_const_buffer peer,
                              mori_const_buffer message) {
  return CallAndWait([&] {
    MORI_REQUIRE(agent);
    MORI_ASSIGN_OR_RETURN(const auto name, ViewOf("peer", peer));
    MORI_ASSIGN_OR_RETURN(const auto bytes, ViewOf("message", message));
    return agent->agent.Notify(name, bytes);
  });
}

mori_status mori_agent_notifications(mori_agent* agent, int64_t timeout_ms, mori_notices** notices,
                                     int64_t* count) {
  return Take(agent, &mori::Agent::Notifications, timeout_ms, notices, count);
}

mori_status mori_agent_lost_peers(mori_agent* agent, int64_t timeout_ms, mori_notices** notices,
                                  int64_t* count) {
  return Take(agent, &mori::Agent::LostPeers, timeout_ms, notices, count);
}

mori_status mori_notices_get(mori_notices* notices, int64_t index, mori_notice* notice) {
  return Call([&] {
    MORI_REQUIRE(notices);
    MORI_RETURN_IF_ERROR(mori::CheckRange("index", index, 0, std::ssize(notices->all) - 1));
    const mori_notices::Notice& own = notices->all[index];
    return mori::capi::Write(
        "notice",
        {.peer = BufferOf(own.peer), .message = BufferOf(own.message), .status = own.status},
        notice);
  });
}

mori_status mori_notices_destroy(mori_notices* notices) { return mori::capi::Destroy(notices); }
