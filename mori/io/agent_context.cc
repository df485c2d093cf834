#include "mori/io/agent_context.h"

#include "absl/time/clock.h"
#include "mori/base/format.h"
#include "mori/base/gate.h"
#include "mori/base/system.h"

namespace mori::io {
namespace {

constexpr Format kHello{"mori.agent", 2, "agent's greeting"};
constexpr int64_t kMaxNameBytes = 256;

}  // namespace

absl::Status AgentContext::Configure(const std::string& name, const AgentOptions& options) {
  MORI_ASSIGN_OR_RETURN(const Settings settings, ReadSettings());
  MORI_RETURN_IF_ERROR(CheckRange("the name's length", std::ssize(name), 1, kMaxNameBytes));
  MORI_RETURN_IF_ERROR(CheckRange("link", static_cast<int>(options.link), 0, 3));
  MORI_RETURN_IF_ERROR(CheckRange("queue_depth", options.queue_depth, 2, INT32_MAX));
  timeout = options.timeout.value_or(settings.timeout);
  MORI_RETURN_IF_ERROR(CheckTimeout(timeout));
  identity.name = name;
  MORI_ASSIGN_OR_RETURN(identity.id, RandomToken());
  token = given_token = options.token.empty() ? settings.token : options.token;
  MORI_RETURN_IF_ERROR(CheckRange("the token's length", std::ssize(token), 0, kMaxTokenBytes));
  if (token.empty()) {
    MORI_ASSIGN_OR_RETURN(token, RandomToken());
  }
  if (!settings.trace.empty()) {
    MORI_ASSIGN_OR_RETURN(track, Track::Open(settings.trace, "agent " + name, kMaxRanks));
  }
  interfaces = settings.socket_interfaces;
  node_id_ = settings.node_id;
  MORI_RETURN_IF_ERROR(CheckRange("the length of MORI_NODE_ID", std::ssize(node_id_), 0, 64));
  link = options.link;
  between_nodes = link == LinkChoice::kAuto    ? settings.transport
                  : link == LinkChoice::kVerbs ? Transport::kVerbs
                                               : Transport::kTcp;
  nics_ = std::make_unique<transport::NicList>(options.rdma_devices);
  queue_depth_ = options.queue_depth;
  if (between_nodes == Transport::kTcp) return absl::OkStatus();
  // A list of devices with a mistake in it is refused now. A machine without RDMA is an error only
  // if verbs were asked for.
  const bool listed = !options.rdma_devices.empty() || !settings.rdma_devices.empty();
  if (between_nodes == Transport::kVerbs || (listed && absl::IsInvalidArgument(Nics().status())))
    return Nics().status();
  return absl::OkStatus();
}

std::string AgentContext::LocalName(const Address& bound) const {
  return absl::StrCat("mori/", bound.ToString(), "/", node_id_);
}

transport::LinkOptions AgentContext::LinkOptionsFor(transport::Direct direct) {
  if (direct != transport::Direct::kVerbs) return {direct};
  return {direct, *Nics(), queue_depth_, between_nodes == Transport::kVerbs};
}

void AgentContext::Trace(const std::string& peer, const transport::Work& work) const {
  constexpr absl::string_view kNames[] = {"write", "read", "atomic"};
  const int64_t end = absl::GetCurrentTimeNanos();
  const int64_t started = work.started_ns == 0 ? end : work.started_ns;
  const Track::Slice phases[] = {{"wait to start", work.posted_ns, started},
                                 {"move data", started, end}};
  track->Add("transfers", {kNames[static_cast<int>(work.plan->op) - 1], work.posted_ns, end},
             absl::StrCat(work.plan->bytes, " bytes, peer ", peer, work.status.ok() ? "" : ": ",
                          work.status.message()),
             phases);
}

Message Hello::Serialize() const {
  WireWriter writer = kHello.Start();
  writer.Int(static_cast<int>(role)).String(nonce).String(identity.name).String(identity.id);
  return {writer.String(token).Int(static_cast<int>(between_nodes)).Take()};
}

absl::StatusOr<Hello> Hello::Parse(const Message& message) {
  WireReader reader(message.bytes);
  MORI_RETURN_IF_ERROR(kHello.Expect(reader));
  Hello hello{static_cast<Role>(reader.Int(0, 2)),
              reader.String(),
              {reader.String(), reader.String()},
              reader.String(),
              static_cast<Transport>(reader.Int(0, 2))};
  MORI_RETURN_IF_ERROR(reader.Finish("an agent's greeting"));
  return hello;
}

Message Welcome::Serialize() const {
  WireWriter writer = kHello.Start();
  writer.Error({refusal.code(), -1, std::string(refusal.message())});
  writer.String(identity.name).String(identity.id).String(token);
  return {writer.Int(static_cast<int>(direct)).Take()};
}

absl::StatusOr<Welcome> Welcome::Parse(const Message& message) {
  WireReader reader(message.bytes);
  MORI_RETURN_IF_ERROR(kHello.Expect(reader));
  const RankError error = reader.Error();
  Welcome welcome{{},
                  {reader.String(), reader.String()},
                  reader.String(),
                  static_cast<transport::Direct>(reader.Int(0, 2))};
  MORI_RETURN_IF_ERROR(reader.Finish("an agent's greeting"));
  MORI_RETURN_IF_ERROR(absl::Status(error.code, absl::StrCat("refused: ", Quoted(error.message))));
  return welcome;
}

}  // namespace mori::io
