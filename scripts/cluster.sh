#!/usr/bin/env bash
# Tests cluster/ against a real API server, or measures it.
# Usage: cluster.sh [test|bench|build]   With build, it only fetches and compiles what the test needs.

# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

act=${1:-test}
[[ $act =~ ^(test|bench|build)$ ]] || die "there is no '$act'; choose test, bench or build"
"$ROOT/scripts/setup.sh" cluster

tools=$CACHE/kubernetes
PATH=$tools/bin:$PATH
if ! hash etcd kube-apiserver kubectl 2>/dev/null; then
	command -v micromamba >/dev/null ||
		die "install micromamba, or put etcd, kube-apiserver and kubectl 1.33 or newer on the PATH"
	say "Fetching Kubernetes"
	micromamba create --yes --quiet --prefix "$tools" --override-channels --channel conda-forge \
		kubernetes-server=1.34 kubernetes-client=1.34 etcd >&2
fi

cd "$ROOT/cluster"
options=(--locked --target-dir "$RELEASE/../cluster")
[ "$act" != bench ] || options+=(--release)
program=$(cargo test "${options[@]}" --lib --test cluster --no-run --message-format json-render-diagnostics |
	grep -oP '"executable":"\K[^"]*/cluster-[^"/]*')
[ "$act" != build ] || exit 0

# Nothing in these namespaces can reach a real network, or outlive the test.
isolated() {
	local as=()
	[ "$(id -u)" = 0 ] || as=(--map-root-user)
	TRIMTAB_NETNS=1 unshare "${as[@]}" --net --pid --mount-proc --kill-child "$program" --nocapture "$@"
}

# A guest cannot fetch these from in there.
"$ROOT/scripts/guest/kernel.sh" 6.18 >/dev/null
"$ROOT/scripts/guest/rootfs.sh" >/dev/null
if [ "$act" = test ]; then
	cargo test "${options[@]}" --lib
	isolated
	exit
fi
figures() { isolated --ignored --quiet "$1" | grep -vE '^(running|test |\.?$)'; }
ulimit -n "$(ulimit -Hn)"
figures starved
printf '\n%s\n\n' "One controller and a real API server, native, with simulated nodes."
echo "| Nodes | Pods | All have shares, s | Requests/s | Writes but renewals | A starved node is fed, s | Controller, % of a CPU | MiB |"
echo "|--:|--:|--:|--:|--:|--:|--:|--:|"
for nodes in ${NODES:-100 300 1000}; do NODES=$nodes figures scale; done
