#include "tests/transfers/child.h"

#include <spawn.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <csignal>
#include <thread>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "mori/device/device.h"

namespace mori::testing {
namespace {

absl::Status FloodFrom(const Agent& agent, const LocalRegion& local,
                       const std::string& descriptor) {
  MORI_ASSIGN_OR_RETURN(const RemoteRegion remote, agent.Attach(descriptor));
  MORI_ASSIGN_OR_RETURN(const LinkKind link, agent.LinkBetween(local, remote));
  const int64_t bytes = remote.size();
  const std::vector<int64_t> zeros(100'000);
  const Pieces pieces{&local, &remote, zeros, zeros, {&bytes, 1}};
  MORI_ASSIGN_OR_RETURN(const Batch endless, agent.Prepare(Direction::kWrite, {&pieces, 1}));
  MORI_RETURN_IF_ERROR(Write(agent, local, remote, 0, bytes, {.notify = LinkName(link)}).status());
  return Done(endless.Post());
}

void Serve(const char* orders) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  prctl(PR_SET_PTRACER, getppid());
  const std::vector<std::string> words = absl::StrSplit(orders, ' ');
  Device* const device = Device::Open(words[0]).value();
  const bool allocated = words[1] == "1";
  const int64_t bytes = std::stol(words[4]);
  const Memory memory = device->Allocate(2 * bytes).value();
  const AgentOptions options{.listen = words[6],
                             .link = static_cast<LinkChoice>(std::stoi(words[2])),
                             .rdma_devices = words[3]};
  const Agent agent = Agent::Create(words[5], options).value();
  const auto say = [&](const std::string& message) {
    if (agent.Notify(words[8], message).ok()) return;
    EXPECT_OK(agent.Notify(agent.Connect(words[7]).value(), message));
  };
  std::vector<LocalRegion> regions;
  for (const int i : {0, 1}) {
    regions.push_back((allocated ? agent.Allocate(bytes, {device})
                                 : agent.Register(memory.get() + i * bytes, bytes, {device}))
                          .value());
    const std::string contents = Child::Contents(i, bytes);
    ASSERT_OK(device->Copy(regions.back().data(), contents.data(), bytes, nullptr));
    ASSERT_OK(device->Synchronize(nullptr));
    say(regions.back().Descriptor());
  }
  say(agent.address());
  while (true) {
    const std::string order = agent.Notifications(kLong).value().at(0).message;
    say((order.empty() ? regions[0].Deregister() : FloodFrom(agent, regions[1], order)).ToString());
  }
}

class Server : public ::testing::Environment {
  void SetUp() override {
    const char* const orders = std::getenv("SERVE");  // NOLINT(concurrency-mt-unsafe)
    if (orders == nullptr) return;
    Serve(orders);
    _exit(1);  // it should have been killed
  }
};
[[maybe_unused]] const auto* const kServer = ::testing::AddGlobalTestEnvironment(new Server);

}  // namespace

Child::Child(const ChildOptions& options, const Agent& parent, std::string name,
             const std::string& listen)
    : parent_(parent), name_(std::move(name)) {
  prctl(PR_SET_PTRACER, getpid());  // which takes in its descendants
  const std::tuple words(options.device, options.allocated ? 1 : 0, static_cast<int>(options.link),
                         options.rdma_devices, options.bytes, name_, listen, parent.address(),
                         parent.name());
  std::string orders = "SERVE=" + absl::StrJoin(words, " ");
  std::vector<char*> variables = {orders.data()};
  for (char** variable = environ; *variable != nullptr; ++variable) variables.push_back(*variable);
  variables.push_back(nullptr);
  const char* arguments[] = {"server", "--gtest_filter=*", "--rank_of_job", "0", nullptr};
  EXPECT_EQ(posix_spawn(&process_, "/proc/self/exe", nullptr, nullptr,
                        const_cast<char**>(arguments), variables.data()),
            0);
  for (std::string& descriptor : descriptors) descriptor = Hear();
  address = Hear();
}

std::string Child::Contents(int region, int64_t bytes) {
  std::vector<uint64_t> words(bytes / 8);
  for (uint64_t i = 0; i < words.size(); ++i) words[i] = (2 * i + region + 1) * 0x9e3779b97f4a7c15;
  return {reinterpret_cast<const char*>(words.data()), 8 * words.size()};
}

std::string Child::Deregister() {
  EXPECT_OK(parent_.Notify(name_, ""));
  return Hear();
}

std::string Child::Flood(const LocalRegion& region) {
  EXPECT_OK(parent_.Notify(name_, region.Descriptor()));
  std::string link = Hear();
  // The child's message has woken this process, most likely on the child's core and between two
  // copies.
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
  return link;
}

std::string Child::Hear() {
  if (unheard_.empty()) unheard_ = parent_.Notifications(kLong).value();
  std::string message = unheard_.at(0).message;
  unheard_.erase(unheard_.begin());
  return message;
}

void Child::Kill() {
  if (process_ != 0 && kill(process_, SIGKILL) == 0)
    waitpid(std::exchange(process_, 0), nullptr, 0);
}

void Child::Stop() const {
  EXPECT_TRUE(kill(process_, SIGSTOP) == 0 && waitpid(process_, nullptr, WUNTRACED) == process_);
}

void Child::Continue() const { EXPECT_EQ(kill(process_, SIGCONT), 0); }

}  // namespace mori::testing
