// Making, watching and ending communicators.
#include <algorithm>
#include <cstring>

#include "capi/handles.h"
#include "mori/base/settings.h"
#include "mori/comm/state.h"

using mori::Bootstrap;
using mori::Communicator;
using mori::capi::Call;
using mori::capi::CallOnHosts;
using mori::capi::Give;

namespace {

mori_status Create(const mori_comm_options* given, mori_comm** comm,
                   absl::FunctionRef<absl::StatusOr<std::unique_ptr<Bootstrap>>()> make_bootstrap) {
  return mori::capi::CallAndWait(nullptr, [&] {
    MORI_REQUIRE(comm);
    MORI_ASSIGN_OR_RETURN(const mori_comm_options own,
                          mori::capi::ReadOrDefaults("options", given));
    mori::CommunicatorOptions options;
    if (own.device != nullptr) options.device = &own.device->device;
    if (own.timeout_ms != 0) options.timeout = absl::Milliseconds(own.timeout_ms);
    MORI_ASSIGN_OR_RETURN(const std::unique_ptr<Bootstrap> bootstrap, make_bootstrap());
    MORI_ASSIGN_OR_RETURN(Communicator made, Communicator::Create(*bootstrap, options));
    *comm = new mori_comm{std::move(made)};
    return absl::OkStatus();
  });
}

mori_status With(mori_comm* comm, absl::FunctionRef<absl::Status(Communicator&)> work) {
  return Call([&] {
    MORI_REQUIRE(comm);
    return work(comm->communicator);
  });
}

}  // namespace

mori_status mori_get_job_info(mori_job_info* info) {
  return Call([&] {
    MORI_ASSIGN_OR_RETURN(const std::optional<mori::JobPlace> found, mori::ReadJobPlace());
    const mori::JobPlace job = found.value_or(mori::JobPlace{});
    MORI_ASSIGN_OR_RETURN(const mori::Settings settings, mori::ReadSettings());
    return mori::capi::Write("info",
                             {.rank = job.rank,
                              .size = job.size,
                              .local_rank = job.local_rank,
                              .timeout_ms = absl::ToInt64Milliseconds(
                                  absl::Ceil(settings.timeout, absl::Milliseconds(1)))},
                             info);
  });
}

mori_status mori_comm_from_env(const mori_comm_options* options, mori_comm** comm) {
  return Create(options, comm, [] { return mori::EnvironmentBootstrap(); });
}

mori_status mori_unique_id(char* id, int64_t bytes) {
  return Call([&] {
    MORI_RETURN_IF_ERROR(mori::capi::CheckRoom("id", mori_buffer{id, bytes}, MORI_UNIQUE_ID_BYTES));
    MORI_ASSIGN_OR_RETURN(const std::string text, mori::NewUniqueId());
    MORI_RETURN_IF_ERROR(mori::capi::CheckRoom("id", mori_buffer{id, bytes}, std::ssize(text) + 1));
    std::memcpy(id, text.c_str(), text.size() + 1);
    return absl::OkStatus();
  });
}

mori_status mori_comm_from_id(const char* id, int32_t rank, int32_t size,
                              const mori_comm_options* options, mori_comm** comm) {
  return Create(options, comm, [&]() -> absl::StatusOr<std::unique_ptr<Bootstrap>> {
    MORI_REQUIRE(id);
    return mori::UniqueIdBootstrap(id, rank, size);
  });
}

mori_status mori_comm_from_callback(mori_all_gather_callback all_gather, void* user, int32_t rank,
                                    int32_t size, const mori_comm_options* options,
                                    mori_comm** comm) {
  return Create(options, comm, [&]() -> absl::StatusOr<std::unique_ptr<Bootstrap>> {
    MORI_REQUIRE(all_gather);
    return mori::CallbackBootstrap(rank, size, [=](const void* mine, void* all, size_t bytes) {
      const int32_t code = all_gather(user, mine, all, static_cast<int64_t>(bytes));
      return code == 0 ? absl::OkStatus() : absl::UnknownError(absl::StrCat("it returned ", code));
    });
  });
}

mori_status mori_comm_split(mori_comm* comm, int32_t color, int32_t key, mori_comm** part) {
  return CallOnHosts(comm, [&] {
    MORI_REQUIRE(part);
    MORI_ASSIGN_OR_RETURN(std::optional<Communicator> made, comm->communicator.Split(color, key));
    *part = made ? new mori_comm{*std::move(made)} : nullptr;
    return absl::OkStatus();
  });
}

mori_status mori_comm_shrink(mori_comm* comm, int32_t* old_ranks, int64_t length,
                             mori_comm** smaller) {
  return CallOnHosts(comm, [&] {
    MORI_REQUIRE(old_ranks);
    MORI_REQUIRE(smaller);
    MORI_RETURN_IF_ERROR(mori::CheckRange("length", length, comm->communicator.size(), INT64_MAX));
    MORI_ASSIGN_OR_RETURN(Communicator::Survivors left, comm->communicator.Shrink());
    *smaller = new mori_comm{std::move(left.communicator)};
    std::ranges::copy(left.old_ranks, old_ranks);
    return absl::OkStatus();
  });
}

mori_status mori_comm_destroy(mori_comm* comm) { return mori::capi::Destroy(comm); }

mori_status mori_comm_rank(mori_comm* comm, int32_t* rank) {
  return With(comm, [&](Communicator& own) { return Give("rank", rank, own.rank()); });
}

mori_status mori_comm_size(mori_comm* comm, int32_t* size) {
  return With(comm, [&](Communicator& own) { return Give("size", size, own.size()); });
}

mori_status mori_comm_device(mori_comm* comm, mori_device** device) {
  return With(comm, [&](Communicator& own) {
    return Give("device", device, mori_device::Of(own.device()));
  });
}

mori_status mori_comm_check(mori_comm* comm) {
  return With(comm, [](Communicator& own) { return own.Check(); });
}

mori_status mori_comm_synchronize(mori_comm* comm, void* stream) {
  return mori::capi::CallAndWait(mori::capi::StateOf(comm), [&] {
    MORI_REQUIRE(comm);
    MORI_RETURN_IF_ERROR(mori::capi::CheckStream(stream));
    mori::CommunicatorState& state = *comm->communicator.state();
    MORI_RETURN_IF_ERROR(state.device().Synchronize(stream));
    return state.Check();
  });
}

mori_status mori_comm_host_barrier(mori_comm* comm) {
  return CallOnHosts(comm, [&] { return comm->communicator.HostBarrier(); });
}

mori_status mori_comm_abort(mori_comm* comm) {
  return With(comm, [](Communicator& own) {
    own.Abort();
    return absl::OkStatus();
  });
}

mori_status mori_comm_set_timeout(mori_comm* comm, int64_t timeout_ms) {
  return With(comm,
              [&](Communicator& own) { return own.SetTimeout(absl::Milliseconds(timeout_ms)); });
}

mori_status mori_comm_counters(mori_comm* comm, int32_t peer, mori_counters* counters) {
  return With(comm, [&](Communicator& own) {
    return mori::capi::WriteCounters(own.Counters(peer), counters);
  });
}
