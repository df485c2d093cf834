#!/usr/bin/env bash
# Runs in the guest: `mori info`, the examples, and mori against rdma-core's own programs.
set -euo pipefail
mori=tools/cli/mori examples=examples/rdma peer=tests/verbs/outside_peer
log=$TEST_TMPDIR/log

# Usage: prints PATTERN COMMAND...
prints() {
  local output code=0
  output=$(timeout 60 "${@:2}" 2>&1) || code=$?
  echo "$output"
  ((code == 0)) && grep -qE -- "$1" <<<"$output"
}

# Starts a command, and waits until it has printed PATTERN. Usage: start PATTERN COMMAND...
start() {
  : >"$log"
  timeout 60 stdbuf -oL "${@:2}" >"$log" 2>&1 &
  until grep -qE -- "$1" "$log"; do
    kill -0 $! || { cat "$log" && exit 1; }
    sleep 0.2
  done
}

# Waits for what was started, which must print PATTERN.
finish() {
  wait $! || { cat "$log" && exit 1; }
  prints "$1" cat "$log"
}

prints '^rdma +rxe0: .*regions of ' "$mori" info
prints '^ +port 1: active, Ethernet, .*MTU 4096' "$mori" info
prints '^ +GID 1: 198.51.100.2, RoCE v2' "$mori" info
prints "^problem +MORI_RDMA_DEVICES names 'mlx5_0'" env MORI_RDMA_DEVICES=mlx5_0 "$mori" info
prints '^problem +the memlock limit is 64 KiB' prlimit --memlock=65536 "$mori" info
: >"$TEST_TMPDIR/libibverbs.so.1"
prints '^rdma +unavailable: .*install rdma-core' env LD_LIBRARY_PATH="$TEST_TMPDIR" "$mori" info

start '^client ' env MORI_RDMA_DEVICES=rxe1 "$examples/client_server" server 127.0.0.1
read -ra arguments <"$log"
prints "read 'straight from one" "$examples/client_server" "${arguments[@]}"
finish "says 'done', and the text is 'STRAIGHT FROM ONE MEMORY TO THE OTHER'"

start listening env MORI_RDMA_DEVICES=rxe1 "$examples/multicast" 239.1.2.3
"$examples/multicast" --from 192.0.2.1 239.1.2.3 "to all"
finish "^'to all'"

prints '^OK: 8 clients' "$examples/shared_receive"

start 'local address' ibv_rc_pingpong -d rxe1 -g 1 -p 18515 -n 20 -s 10000 -c -e
until ss -Hltn 'sport = 18515' | grep -q .; do
  kill -0 $!
  sleep 0.2
done
prints '^OK' "$peer" pingpong 18515 20 10000
finish '^20 iters in'
if grep 'invalid data' "$log"; then exit 1; fi

start joined "$peer" listen 239.1.2.4 10 1000
# mckey ends without waiting for its sends, so the kernel's thread that makes them must come first.
prints 'return status 0' chrt --idle 0 mckey -m 239.1.2.4 -b 192.0.2.2 -C 10 -S 1000 -s
finish '^OK'

start 'receiving data transfers' mckey -m 239.1.2.5 -b 192.0.2.2 -C 10 -S 1000
prints '^OK' "$peer" send 239.1.2.5 10 1000
finish 'return status 0'

rdma link delete rxe0 && rdma link delete rxe1 && rdma link delete rxe2 && rdma link delete rxe3
prints '^rdma +unavailable: the kernel has no RDMA device' "$mori" info
