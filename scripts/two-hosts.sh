#!/usr/bin/env bash
# Runs a command as two MPI ranks on two made-up hosts: new network namespaces, joined only to each other.
#   scripts/two-hosts.sh build/bitwright quantize model.onnx -o small.onnx --calib samples/
# It ends by printing the bytes that crossed the link. It needs root, or unprivileged user namespaces.
set -euo pipefail
if [[ -z ${TWO_HOSTS_INSIDE:-} ]]; then
  TWO_HOSTS_INSIDE=1 exec unshare --map-root-user --net --uts "$0" "$@"
fi

folder=$(mktemp -d)
unshare --net --uts sh -c "hostname second && touch $folder/ready && exec sleep infinity" &
second=$!
trap 'kill $second; rm -rf "$folder"' EXIT
until [[ -e $folder/ready ]]; do kill -0 $second && sleep 0.05; done

hostname first
ip link add near type veth peer name far netns $second
ip address add 10.0.0.1/24 dev near
ip link set near up
ip link set lo up
nsenter --target $second --net sh -c 'ip address add 10.0.0.2/24 dev far && ip link set far up && ip link set lo up'

# mpirun calls this in place of ssh, with a host and then a shell command.
printf '#!/bin/sh\nshift\nexec nsenter --target %s --net --uts sh -c "$*"\n' $second > "$folder/enter"
chmod +x "$folder/enter"
printf '10.0.0.1 slots=1\n10.0.0.2 slots=1\n' > "$folder/hosts"

mpirun --allow-run-as-root --hostfile "$folder/hosts" -n 2 --bind-to none --mca plm_rsh_agent "$folder/enter" \
  --mca pml ob1 --mca btl self,tcp --mca btl_tcp_if_include 10.0.0.0/24 --mca oob_tcp_if_include 10.0.0.0/24 "$@"
awk '$1 == "near:" { print "rank 0 received " $2 " bytes and sent " $10 }' /proc/net/dev >&2
