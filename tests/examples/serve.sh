#!/usr/bin/env bash
# Runs the ResNet-18 server and its peer, each of which checks every reply, and gives it bad input.
set -euo pipefail

run=$(dirname "$(readlink -f "$0")")/../../c_examples/serve/run
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

fail() {
    echo "FAILED: $1" >&2
    exit 1
}

# refuses PATTERN ARGUMENT...
refuses() {
    local output
    if output=$("$run" --no-peer "${@:2}" 2>&1); then fail "it accepted ${*:2}"; fi
    grep -q -- "$1" <<<"$output" || fail "${*:2}: $output"
}

# refuses_header PATTERN JSON: the header is shorter than 256 bytes.
refuses_header() {
    printf '%b\0\0\0\0\0\0\0%s' "\\x$(printf %x "${#2}")" "$2" >bad.safetensors
    refuses "$1" --weights bad.safetensors
}

"$run" --requests 20 --fault-period 5 | tee output
# An impatient client may be served in time, though not on any machine of today.
awk '/^requests: .* logits, 4 crashed/ && $2 >= 12 && $2 + $(NF - 1) == 16 { found++ }
    /^(requests per second|median latency|99th-percentile latency): [0-9]/ { found++ }
    /^peak memory/ && $3 > 45 { found++ }
    /^distworker serves [0-9.]+%/ { found++ }
    END { exit found != 11 }' output || fail "a figure is missing or wrong"

refuses "takes a number from 1" --requests 0
refuses "unknown option '--fast'" --fast
refuses "absent: the file cannot be opened" --weights absent
refuses "not a safetensors file" --weights output
refuses_header "not a JSON object" '{"conv1.weight":'
refuses_header "no tensor conv1.weight" '{}'
refuses_header 'type "F16"' '{"conv1.weight":{"dtype":"F16"}}'
refuses_header 'shape \[64\], not \[64,3,7,7\]' '{"conv1.weight":{"dtype":"F32","shape":[64]}}'
first='"conv1.weight":{"dtype":"F32","shape":[64,3,7,7],"data_offsets"'
refuses_header "do not fit its shape" "{$first:[0,4]}}"
refuses_header "ends inside conv1.weight" "{$first:[0,37632]}}"
