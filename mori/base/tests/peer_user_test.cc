// Who counts as this user, in user namespaces where users look alike.
#include <sched.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <fstream>

#include "mori/base/socket.h"
#include "mori/base/system.h"
#include "tests/support/matchers.h"

namespace mori::testing {
namespace {

constexpr uid_t kNobody = 65534;
constexpr uid_t kSomebody = 54321;

enum class Answer : uint8_t { kThisUser = 10, kAnotherUser, kUnsupported, kBroken };

bool Become(uid_t user) { return setresuid(user, user, user) == 0; }

// Enters a user namespace that maps no user.
bool Isolate() { return unshare(CLONE_NEWUSER) == 0; }

// Enters a user namespace that maps only this user, as a container that runs as nobody does.
bool IsolateAsNobody() {
  const uid_t own = geteuid();
  return Isolate() && std::ofstream("/proc/self/uid_map")
                          << absl::StrCat(kNobody, " ", own, " 1") << std::flush;
}

bool HasPeerPidfd(const Fd& socket) {
  constexpr int kPeerPidfd = 77;
  int fd = -1;
  socklen_t size = sizeof(fd);
  return getsockopt(socket.get(), SOL_SOCKET, kPeerPidfd, &fd, &size) == 0 && close(fd) == 0;
}

// Runs `ask` in a child process, which may change who it is.
Answer InChild(const std::function<Answer()>& ask) {
  const pid_t child = fork();
  if (child == 0) _exit(static_cast<int>(ask()));
  int status = 0;
  if (waitpid(child, &status, 0) != child || !WIFEXITED(status)) return Answer::kBroken;
  return static_cast<Answer>(WEXITSTATUS(status));
}

class PeerUserTest : public ::testing::Test {
 protected:
  // What a process that shows as nobody makes of a listener that does too.
  static Answer Ask(const Fd& socket) {
    if (geteuid() != kNobody || PeerCredentials(socket.get())->user != kNobody)
      return Answer::kBroken;
    return PeerIsThisUser(socket) ? Answer::kThisUser : Answer::kAnotherUser;
  }

  std::string name_ = RandomToken().value();
  Fd listener_ = ListenLocal(name_).value();
};

TEST_F(PeerUserTest, ThisProcessIsThisUserButNotOverTcp) {
  EXPECT_TRUE(PeerIsThisUser(ConnectLocal(name_).value()));
  const Fd tcp = ListenTcp({"127.0.0.1", 0}).value();
  EXPECT_FALSE(PeerIsThisUser(
      ConnectTcp({"127.0.0.1", PortOf(tcp).value()}, Deadline(absl::Seconds(10))).value()));
}

TEST_F(PeerUserTest, TwoUsersWhoLookLikeNobodyAreNotOneUser) {
  const Answer answer = InChild([&] {
    if (!Become(kSomebody) || !Isolate()) return Answer::kUnsupported;
    return Ask(ConnectLocal(name_).value());
  });
  if (answer == Answer::kUnsupported) GTEST_SKIP() << "needs root, and user namespaces";
  EXPECT_EQ(answer, Answer::kAnotherUser);
}

TEST_F(PeerUserTest, OneUserWhoLooksLikeNobodyIsThisUser) {
  for (const auto isolate : {Isolate, IsolateAsNobody}) {
    const Answer answer = InChild([&] {
      const Fd socket = ConnectLocal(name_).value();
      return HasPeerPidfd(socket) && isolate() ? Ask(socket) : Answer::kUnsupported;
    });
    if (answer == Answer::kUnsupported) GTEST_SKIP() << "needs Linux 6.5, and user namespaces";
    EXPECT_EQ(answer, Answer::kThisUser);
  }
}

TEST_F(PeerUserTest, TheRealNobodyIsThisUser) {
  const Answer answer = InChild([&] {
    if (!Become(kNobody)) return Answer::kUnsupported;
    const Fd own = ListenLocal(name_ + "-nobody").value();
    return Ask(ConnectLocal(name_ + "-nobody").value());
  });
  if (answer == Answer::kUnsupported) GTEST_SKIP() << "needs root";
  EXPECT_EQ(answer, Answer::kThisUser);
}

}  // namespace
}  // namespace mori::testing
