#include "mori/io/greeting.h"

#include "mori/base/format.h"

namespace mori::io {
namespace {

constexpr Format kGreeting{"mori.agent", 3, "agent's greeting"};

}  // namespace

Message Hello::Serialize() const {
  WireWriter writer = kGreeting.Start();
  writer.Int(static_cast<int>(role)).String(nonce).String(identity.name).String(identity.id);
  return {writer.Int(static_cast<int>(nics)).Int(needs_nics ? 1 : 0).Take()};
}

absl::StatusOr<Hello> Hello::Parse(const Message& message) {
  WireReader reader(message.bytes);
  MORI_RETURN_IF_ERROR(kGreeting.Expect(reader));
  Hello hello{static_cast<Role>(reader.Int(0, 2)),
              reader.String(),
              {reader.String(), reader.String()},
              static_cast<Transport>(reader.Int(1, static_cast<int>(Transport::kLibfabric))),
              reader.Int(0, 1) == 1};
  MORI_RETURN_IF_ERROR(reader.Finish("an agent's greeting"));
  return hello;
}

Message Welcome::Serialize() const {
  WireWriter writer = kGreeting.Start();
  writer.Error({refusal.code(), -1, std::string(refusal.message())});
  writer.String(identity.name).String(identity.id).Int(takes_local ? 1 : 0).String(user_secret);
  return {writer.String(nonce).Int(takes_nics ? 1 : 0).String(lack_of_nics).Take()};
}

absl::StatusOr<Welcome> Welcome::Parse(const Message& message) {
  WireReader reader(message.bytes);
  MORI_RETURN_IF_ERROR(kGreeting.Expect(reader));
  const RankError error = reader.Error();
  Welcome welcome{{},
                  {reader.String(), reader.String()},
                  reader.Int(0, 1) == 1,
                  reader.String(),
                  reader.String(),
                  reader.Int(0, 1) == 1,
                  reader.String()};
  MORI_RETURN_IF_ERROR(reader.Finish("an agent's greeting"));
  MORI_RETURN_IF_ERROR(absl::Status(error.code, absl::StrCat("refused: ", Quoted(error.message))));
  return welcome;
}

}  // namespace mori::io
