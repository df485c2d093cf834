// Whether two C functions take and return their arguments in the same way.
#pragma once

#include <type_traits>

namespace mori::testing {

template <class T>
constexpr int PointeeSize() {
  using Pointee = std::remove_pointer_t<T>;
  if constexpr (std::is_pointer_v<T> && requires { sizeof(Pointee); }) {
    return sizeof(Pointee);
  } else {
    return 0;  // a number, an opaque handle or untyped memory
  }
}

// Integers, enums and pointers travel in the same registers, and structs of more than 16 bytes on
// the stack, so only sizes can differ.
template <class Ours, class Theirs>
constexpr bool kSameArgument =
    (std::is_scalar_v<Theirs> || sizeof(Theirs) > 16) && !std::is_floating_point_v<Theirs> &&
    sizeof(Ours) == sizeof(Theirs) && PointeeSize<Ours>() == PointeeSize<Theirs>();

template <class Result, class... Ours, class... Theirs>
constexpr bool SameAbi(int (* /*ours*/)(Ours...), Result (* /*theirs*/)(Theirs...)) {
  if constexpr (sizeof...(Ours) == sizeof...(Theirs)) {
    return sizeof(Result) == sizeof(int) && (kSameArgument<Ours, Theirs> && ...);
  } else {
    return false;
  }
}

// Takes no address, so nothing needs to be linked.
#define MORI_EXPECT_SAME_ABI(member, symbol, parameters) \
  EXPECT_TRUE(SameAbi(decltype(gpu::DriverApi::member){}, decltype(&(symbol)){})) << #symbol;

}  // namespace mori::testing
