#include "mori/queue/proxy/network.h"

#include <algorithm>

#include "absl/strings/numbers.h"
#include "mori/base/status.h"
#include "mori/base/system.h"

namespace mori::queue {

absl::StatusOr<std::shared_ptr<Network>> Network::Start(NetworkOptions options) {
  MORI_ASSIGN_OR_RETURN(std::shared_ptr<net::Loop> loop, net::Loop::Start(options.near_cores));
  return LeftToParent(std::shared_ptr<Network>(new Network(std::move(options), std::move(loop))));
}

absl::StatusOr<QueueRegion> Network::Register(const void* data, int64_t bytes,
                                              const RdmaRegionOptions& options) {
  MORI_RETURN_IF_ERROR(CheckRange("bytes", bytes, 0, INT64_MAX));
  MORI_RETURN_IF_ERROR(CheckRange("access", static_cast<int>(options.access), 0, 2));
  MORI_ASSIGN_OR_RETURN(Device* const device,
                        options.device != nullptr ? options.device : Device::Open("cpu"));
  if (bytes > 0) {
    if (data == nullptr) return InvalidArgument("data is null");
    MORI_RETURN_IF_ERROR(device->CheckUserMemory(data, bytes));
  }
  Device* const gpu = device->info().simt() ? device : nullptr;
  if (gpu != nullptr) MORI_RETURN_IF_ERROR(loop_->PrepareStaging(*gpu));
  MORI_ASSIGN_OR_RETURN(const std::string random, RandomToken());
  QueueAddress start{reinterpret_cast<uintptr_t>(data)};
  std::ignore = absl::SimpleHexAtoi(random.substr(0, 8), &start.key);

  std::unique_lock lock(*loop_);
  while (start.key == 0 || regions_.Find({start.key}, 0, {}).verdict != net::Verdict::kUnknownKey)
    ++start.key;
  const auto region = std::make_shared<net::Region>(
      net::RemoteAddress{start.key, start.address},
      std::span(static_cast<char*>(const_cast<void*>(data)), bytes), gpu, options.access);
  regions_.Add(region);
  lock.unlock();
  // A connection stages what a NIC refuses, and says so.
  region->RegisterWithNearest(options_.nics).IgnoreError();
  const auto remove = [self = shared_from_this(), region](const void* /*data*/) {
    self->Deregister(*region);
  };
  return QueueRegion{start, start, LeftToParent(std::shared_ptr<const void>(data, remove))};
}

void Network::Deregister(net::Region& region) {
  const std::scoped_lock lock(*loop_);
  regions_.Remove(region);
  for (User* const user : users_) user->Withdraw(region);
  const auto unused = [&] {
    return std::ranges::none_of(users_, [&](const User* user) { return user->Uses(region); });
  };
  // After an interrupt, leaving the NICs ends their access at once.
  loop_->Await(Deadline(kDefaultTimeout), unused).IgnoreError();
  region.LeaveNics();
}

}  // namespace mori::queue
