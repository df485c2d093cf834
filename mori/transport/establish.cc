#include "mori/transport/establish.h"

#include "mori/base/log.h"
#include "mori/base/socket.h"
#include "mori/transport/node_link.h"
#include "mori/transport/node_target.h"
#include "mori/transport/verbs_link.h"
#include "mori/transport/verbs_target.h"

namespace mori::transport {

absl::StatusOr<std::unique_ptr<Target>> MakeTarget(SessionSetup setup, const Directory& directory,
                                                   const LinkOptions& options) {
  auto target = std::make_unique<Target>(std::move(setup), directory);
  Message greeting;
  if (options.direct == Direct::kNode) {
    MORI_ASSIGN_OR_RETURN(auto link, NodeTarget::Create(greeting));
    target->SetDirectLink(std::move(link));
  } else if (options.direct == Direct::kVerbs) {
    auto link = std::make_unique<VerbsTarget>(options.nics, target->control_sender());
    greeting.bytes = link->Greeting();
    target->SetDirectLink(std::move(link));
  }
  target->Greet(greeting);
  return target;
}

absl::StatusOr<std::unique_ptr<Initiator>> MakeInitiator(SessionSetup setup,
                                                         const LinkOptions& options) {
  MORI_ASSIGN_OR_RETURN(const Message greeting, setup.control.Await(Deadline(setup.timeout)));
  const pid_t process =
      PeerCredentials(setup.control.socket().get()).value_or(Credentials{}).process;
  auto initiator = std::make_unique<Initiator>(std::move(setup));
  if (options.direct == Direct::kNode) {
    MORI_ASSIGN_OR_RETURN(auto link, NodeLink::Create(greeting, process));
    initiator->SetDirectLink(std::move(link), /*required=*/false);
  } else if (options.direct == Direct::kVerbs) {
    auto link =
        VerbsLink::Create(greeting.bytes, {options.nics, options.queue_depth, options.required},
                          initiator->control_sender());
    if (link.ok()) {
      initiator->SetDirectLink(*std::move(link), options.required);
    } else if (options.required) {
      return link.status();
    } else {
      Log(LogLevel::kWarning, absl::StrCat("a peer is reached by TCP: ", link.status().message()));
    }
  }
  return initiator;
}

}  // namespace mori::transport
