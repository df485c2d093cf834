// No secret is in what the ranks send: to the hub, or to each other in a set-up, split or shrink.
#include <sys/socket.h>

#include <set>
#include <thread>

#include "absl/strings/escaping.h"
#include "absl/strings/str_split.h"
#include "mori/base/socket.h"
#include "mori/bootstrap/split.h"
#include "mori/bootstrap/tests/jobs.h"

namespace mori::testing {
namespace {

struct Recording {
  void Add(absl::string_view more) {
    const MutexLock lock(mutex);
    absl::StrAppend(&bytes, more);
  }
  bool Has(const std::string& text) {
    const MutexLock lock(mutex);
    return absl::StrContains(bytes, text);
  }
  // Secrets are hexadecimal, and could travel in either form.
  bool HasSecret(const std::string& secret) {
    EXPECT_EQ(secret.size(), 32);
    return Has(secret) || Has(absl::HexStringToBytes(secret));
  }

  Mutex mutex;
  std::string bytes ABSL_GUARDED_BY(mutex);
};

// All that this process has written to any socket.
Recording& Sent() { return PerProcess<Recording>(); }

// Takes one connection, and passes its bytes to `target` and back until either end closes.
void RecordAndForward(const Fd& listener, const Address& target, Recording& recording) {
  ASSERT_TRUE(WaitFor(listener, POLLIN, Deadline(kPatient)));
  MessageSocket ends[] = {MessageSocket(Accept(listener).value()),
                          MessageSocket(ConnectTcp(target, Deadline(kPatient)).value())};
  for (int from = 0;; from = 1 - from) {
    WaitFor(ends[from].socket(), POLLIN, Deadline(absl::Milliseconds(1)));
    const absl::StatusOr<std::optional<Message>> message = ends[from].Receive();
    if (!message.ok()) return;
    if (!message->has_value()) continue;
    recording.Add((*message)->bytes);
    ends[1 - from].Send(**message);
  }
}

TEST(SecrecyTest, ARelayBeforeTheHubSeesNoSecret) {
  std::vector<std::string> id = absl::StrSplit(NewUniqueId().value(), '/');
  const Address hub{"127.0.0.1", Address::Parse(id[2]).value().port};
  Recording recording;
  std::string secrets[2];
  {
    std::vector<std::jthread> threads;
    for (const int rank : {0, 1}) {
      Fd listener = ListenTcp({"127.0.0.1", 0}).value();
      const std::string relayed =
          absl::StrCat("mori/", id[1], "/127.0.0.1:", PortOf(listener).value(), "/", id[3]);
      threads.emplace_back(
          [&, own = std::move(listener)] { RecordAndForward(own, hub, recording); });
      threads.emplace_back([&, rank, relayed] {
        secrets[rank] = Join(*UniqueIdBootstrap(relayed, rank, 2).value(), 771'771)->secret();
      });
    }
  }
  EXPECT_EQ(secrets[0], secrets[1]);
  EXPECT_TRUE(recording.Has("771771"));
  EXPECT_FALSE(recording.HasSecret(id[3]));
  EXPECT_FALSE(recording.HasSecret(secrets[0]));
}

TEST(SecrecyTest, NoSocketCarriesASecretOfTheJobOrOfAGroupMadeFromIt) {
  InProcesses(6, [](Bootstrap& bootstrap) {
    const int node = bootstrap.rank() / 2;
    const std::unique_ptr<Group> whole = Join(bootstrap, node);
    std::unique_ptr<Group> part;
    ASSERT_OK(SplitGroup(*whole, bootstrap.rank() % 2, 0, [&](Bootstrap& own) {
      part = Join(own, node);
      return absl::OkStatus();
    }));
    ASSERT_OK(bootstrap.Barrier(kPatient));
    whole->Fail({absl::StatusCode::kAborted, -1, "the ranks give up"});
    NextGroup next(node, kPatient);
    ASSERT_OK(Regrouping(*whole).Run(next));
    ASSERT_OK(next.group().AllGather("sending a marker"));

    EXPECT_TRUE(Sent().Has("sending a marker"));
    EXPECT_THAT(
        (std::set{bootstrap.secret(), whole->secret(), part->secret(), next.group().secret()}),
        ::testing::SizeIs(4));
    EXPECT_FALSE(Sent().HasSecret(bootstrap.secret()));
    for (const Group* group : {whole.get(), part.get(), &next.group()}) {
      EXPECT_FALSE(Sent().HasSecret(group->secret()));
      EXPECT_FALSE(Sent().HasSecret(DeriveSecret(group->secret(), "control")));
    }
    EXPECT_OK(bootstrap.Barrier(kPatient));
  });
}

}  // namespace

extern "C" ssize_t __real_sendmsg(int fd, const msghdr* message, int flags);
extern "C" ssize_t __wrap_sendmsg(int fd, const msghdr* message, int flags) {
  for (const iovec& part : std::span(message->msg_iov, message->msg_iovlen))
    Sent().Add({static_cast<const char*>(part.iov_base), part.iov_len});
  return __real_sendmsg(fd, message, flags);
}

}  // namespace mori::testing
