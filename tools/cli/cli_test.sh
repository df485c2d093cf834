#!/usr/bin/env bash
# The mori command, as a user runs it.
# shellcheck disable=SC2016 # the ranks' shells expand these
set -euo pipefail
mori=$1
cd "$(dirname "$mori")" && mori=$PWD/mori && cd "$TEST_TMPDIR"

# Usage: expect EXIT_CODE PATTERN COMMAND...
expect() {
  local code=0 output
  output=$(timeout 60 "${@:3}" 2>&1) || code=$?
  [[ $code == "$1" && $output =~ $2 ]] || {
    echo "wanted code $1 and /$2/ from: ${*:3}; got $code and: $output"
    exit 1
  }
}

wait_until() {
  local _
  for _ in {1..200}; do
    "$@" && return
    sleep 0.05
  done
  echo "never true: $*"
  exit 1
}
gone() { ! grep -qsv ') Z ' "/proc/$1/stat"; }

expect 0 'cpu .*cuda.*hip' "$mori" info
expect 0 "problem +MORI_TIMEOUT is 'soon'" env MORI_TIMEOUT=soon "$mori" info
expect 0 'self-test cpu, proxy on TCP: passed.*cpu, direct: unavailable: direct queues need an RDMA' \
  env MORI_TRANSPORT=tcp "$mori" info --self-test
expect 1 'cpu, direct: FAILED: direct queues need an RDMA' \
  env MORI_TRANSPORT=tcp MORI_GPU_QUEUES=direct "$mori" info --self-test
expect 1 "self-test FAILED: MORI_GPU_QUEUES is 'fast'" env MORI_GPU_QUEUES=fast "$mori" info --self-test

expect 0 '^$' "$mori" run -n 3 -- sh -c 'echo "$MORI_RANK $LOCAL_RANK $MORI_WORLD_SIZE" >>ranks'
expect 0 $'^0 0 3\n1 1 3\n2 2 3$' sort ranks
expect 0 '^<-n><\[a,b\]><><--><x y>$' "$mori" run -n 1 -- printf '<%s>' -n '[a,b]' '' -- 'x y'
expect 0 '^<-n><2>$' "$mori" run -n1 printf '<%s>' -n 2
for spelling in -np --np --nproc-per-node; do
  expect 0 '^<-np><-np>$' "$mori" run -k $spelling 2 printf '<%s>' -np
done
expect 1 "cannot run 'no-such-program'" "$mori" run -n 2 -- no-such-program
expect 1 'no program' "$mori" run -n 2
expect 1 'from 1 to 1024' "$mori" run -n 0 -- true
expect 2 'required' "$mori" run -- true

# One rank's failure ends the others, also one that ignores SIGTERM, and their children.
expect 7 'rank 1 exited with code 7' "$mori" run -n 2 -- sh -c \
  'if [ "$MORI_RANK" = 1 ]; then exit 7; fi; trap "" TERM; sleep 100 & echo $! >child; wait'
wait_until gone "$(<child)"
expect 137 'rank 0 was ended by a signal' "$mori" run -n 1 -- sh -c 'kill -9 $$'

# With --keep-going the others finish, and a rank that is still stopped after that is ended.
expect 7 'rank 1 exited with code 7.*survived.*rank 2 was ended by a signal' "$mori" run -n 3 --keep-going -- sh -c \
  'case $MORI_RANK in 0) sleep 1.5; echo survived;; 1) exit 7;; 2) kill -STOP $$;; esac'

# Signals are passed on, and ranks do not outlive the launcher.
for signal in TERM KILL; do
  rm -f pid.* got.*
  "$mori" run -n 2 -- sh -c \
    'trap "touch got.$MORI_RANK; exit" TERM; echo $$ >pid.$MORI_RANK; for i in $(seq 999); do sleep 0.1; done' &
  wait_until test -s pid.0 -a -s pid.1
  kill -s "$signal" $!
  wait $! || true
  wait_until gone "$(<pid.0)"
  wait_until gone "$(<pid.1)"
  [[ $signal == KILL || (-e got.0 && -e got.1) ]]
done

bench=("$mori" bench moe --tokens 9 --hidden 130 --steps 2 --repeats 1)
expect 0 'Results checked.*moe .*combine_ordinary' "${bench[@]}" --ranks 3 --dtype BF16 --blocks 2
# One rank, one copy of each token: 9 * (138 + 96 + 138 + 72) out and 9 * 2 * 260 back.
expect 0 '^\{"op": "moe", "device": "cpu", "ranks": 1, "bytes": 8676, "median_us": [0-9.]+, "floor_us": [0-9.]+,' \
  "${bench[@]}" --ranks 1 --launch threads --json
# Each timed run starts 2 ms after a barrier, so this takes over 4 s.
expect 0 'measurement 1 has done [0-9]+ of 1001 runs.*Results checked' \
  "$mori" bench allreduce --sizes 8 --steps 1 --repeats 1000
expect 0 'ranks 3' "$mori" run -n 3 -- "${bench[@]}"
expect 0 'ranks 4, nodes 2.*Results checked.*moe_network' "${bench[@]}" --ranks 4 --nodes 2 --connections 2
# Nodes of two ranks and of one. A dispatch and a combine cross with at least their rows.
counts='"flag_words_to_a_peer": [1-9][^}]*"mean_put_bytes": [1-9][^}]*"wire_over_least": [1-9][^}]*"round_trip_us": [1-9][^}]*"sockets_us"'
expect 0 "\"moe\",[^}]*$counts.*\"dispatch\",[^}]*$counts.*\"combine\",[^}]*$counts" "${bench[@]}" --ranks 3 --nodes 2 --json
expect 1 'connections is 9' "${bench[@]}" --nodes 2 --connections 9
expect 1 'top_k is 8, but must be from 1 to 4' "${bench[@]}" --experts 4
expect 1 'must be one of: auto, threads, processes' "${bench[@]}" --launch mpi

for model in 'DeepSeek-V3:7168, experts 256, top_k 8' 'qwen3_moe:4096, experts 128, top_k 8' 'mixtral:4096, experts 8, top_k 2' \
  'gpt-oss:2880, experts 128, top_k 4' 'Kimi K2:7168, experts 384, top_k 8'; do
  expect 0 "hidden ${model#*:},.*Results checked.*moe_split" "$mori" bench moe --model "${model%:*}" \
    --tokens 5 --steps 1 --repeats 1 --layout expert --quantize --split
done
expect 1 'must be one of: deepseek-v3, qwen3-moe' "${bench[@]}" --model llama
expect 0 'Results checked' "${bench[@]}" --layout expert --expert-capacity 8 --alignment 4 --power-of-two --scale-layout column
expect 0 'Results checked' "${bench[@]}" --scale-layout column --split
# 9 * (260 + 96) in and 72 * (138 + 16) out; then 72 + 9 rows of 260.
expect 0 '"op": "moe", [^}]*"bytes": 35352,' "${bench[@]}" --ranks 1 --layout expert --quantize --json
expect 1 'rank 0 needs 72 rows, but max_received is 70' "${bench[@]}" --ranks 1 --layout expert --max-received 70

bench=("$mori" bench allreduce --steps 2 --repeats 1)
expect 0 'Results checked.*allreduce 12 B .*auto: one-shot.*ring.*allreduce 1 MiB .*auto: two-shot' \
  "${bench[@]}" --ranks 3 --sizes '12,1 MiB' --algorithm auto,Ring
# Each of two ranks reads 4 KiB and writes as much.
expect 0 '^\{"op": "allreduce", "device": "cpu", "ranks": 2, "bytes": 16384, "median_us": [0-9.]+, "floor_us": [0-9.]+,.*"message_bytes": 4096' \
  "${bench[@]}" --size 4k --dtype bf16 --memory Ordinary --in-place --json
expect 1 'no whole number of float32' "${bench[@]}" --sizes 6
expect 1 'no whole number of float32' "${bench[@]}" --sizes 0
expect 2 'sizes' "${bench[@]}" --sizes lots
expect 0 'nodes 2.*Results checked' "${bench[@]}" --ranks 3 --nodes 2 --dtype bf16 --sizes 12,1M
expect 0 '"peers": 1, [^}]*"least_wire_bytes": 2097152, "wire_over_least": 1\.0' "${bench[@]}" --nodes 2 --sizes 1M --json
expect 1 'cannot sum uint8' "${bench[@]}" --dtype uint8
expect 1 'must be one of: auto, one-shot' "${bench[@]}" --algorithm tree
expect 1 "Open MPI's mpirun" "${bench[@]}" --mpi

bench=("$mori" bench collectives --steps 2 --repeats 1)
expect 0 'Results checked.*reduce_scatter 12 B .*all_gather 12 B .*broadcast 12 B .*all_to_all 5004 B .*barrier ' \
  "${bench[@]}" --ranks 3 --sizes 1,5001
expect 0 'Results checked.*Across nodes.*reduce_scatter.*barrier ' "${bench[@]}" --ranks 4 --nodes 2 --sizes 64k
# Four of the nine pairs of ranks are on different nodes.
expect 0 '^\{"op": "all_to_all", [^}]*"least_wire_bytes": 4000,[^}]*\}$' \
  "${bench[@]}" --ranks 3 --nodes 2 --op All-To-All --sizes 3000 --json
expect 1 'must be one of: reduce_scatter, all_gather' "${bench[@]}" --ops gather
expect 1 'a size is 0' "${bench[@]}" --sizes 0

bench=("$mori" bench put --steps 1 --repeats 1 --laps 10)
expect 0 'Results checked.*put_signal 8 B .*put 5001 B ' "${bench[@]}" --sizes 5001 --blocks 2
expect 0 'nodes 2.*Results checked.*put_signal 8 B .*discarded_puts' "${bench[@]}" --sizes 5001 --nodes 2
expect 1 'is for 2 ranks' "${bench[@]}" --ranks 3

transfer=("$mori" bench transfer --steps 2 --repeats 1 --sizes '1,5001' --pieces 33 --piece-size 1KiB)
expect 0 'link mapped, floor memcpy.*Results checked.*write 1 B .*read 5001 B .*write_scattered 33 KiB .*read_scattered' \
  "${transfer[@]}"
expect 0 'memory registered, link (cross-memory|local-socket).*Results checked' "${transfer[@]}" --memory Registered
expect 0 '"op": "read_scattered", "device": "cpu", "ranks": 2, "bytes": 67584, [^}]*"link": "tcp", "floor": "socket"' \
  "${transfer[@]}" --link tcp --json
expect 1 'must be one of: auto, tcp, verbs' "${transfer[@]}" --link pigeon
expect 1 'the piece size is 0' "$mori" bench transfer --piece-size 0
expect 1 'is for 2 ranks' "${transfer[@]}" --ranks 3

# Two steps of one Slurm job, at once, each with the variables that srun sets.
tasks=()
for task in 0.0 0.1 1.0 1.1; do
  SLURM_JOB_ID=$$ SLURM_STEP_ID=${task%.*} SLURM_PROCID=${task#*.} SLURM_LOCALID=${task#*.} SLURM_STEP_NUM_TASKS=2 \
    SLURM_STEP_NUM_NODES=1 timeout 60 "${bench[@]}" --sizes $((${task%.*} + 7)) >"task.$task" &
  tasks+=($!)
done
for task in "${tasks[@]}"; do wait "$task"; done
expect 0 'put 7 B .*put 8 B ' cat task.0.0 task.1.0
expect 0 '^mori [0-9]+\.[0-9]+\.[0-9]+$' "$mori" --version
