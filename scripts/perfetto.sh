#!/usr/bin/env bash
# Has a guest make traces, and decodes them by the schema that Perfetto publishes on PyPI.
# It fails on a field that the schema lacks, and if one of those that a viewer needs is missing.

# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

VERSION=0.59.1
schema=$CACHE/perfetto-$VERSION.descriptors
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

if [ ! -s "$schema" ]; then
	/usr/bin/python3 -m venv "$work/venv"
	"$work/venv/bin/pip" install --quiet "perfetto==$VERSION"
	"$work/venv/bin/python" - >"$work/schema" <<-PYTHON
		import sys
		from google.protobuf.descriptor_pb2 import FileDescriptorSet
		from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import DESCRIPTOR
		files = FileDescriptorSet()
		DESCRIPTOR.CopyToProto(files.file.add())
		sys.stdout.buffer.write(files.SerializeToString())
	PYTHON
	mv "$work/schema" "$schema"
fi

cat >"$work/record" <<-'SHELL'
	set -e
	cd /sys/fs/cgroup && echo +cpu >cgroup.subtree_control && mkdir web
	printf '%s\n' '[sched]' 'policy = "fifo"' '[[limits.app]]' 'name = "web"' 'cgroups = "web"' 'cpu = 0.3' '[trace]' >/tmp/config
	trimtab run --config /tmp/config &
	until trimtab status >/dev/null 2>&1; do sleep 0.1; done
	sh -c 'echo $$ >web/cgroup.procs && exec timeout 0.5 trimtab-load spin --threads 2 --name hog' >/dev/null || true
	trimtab trace /host/out/trace
SHELL
"$ROOT/scripts/guest.sh" --icount --bin "$work/record" --out "$work/out" -- sh /usr/local/bin/record
protoc --descriptor_set_in="$schema" --decode=perfetto.protos.Trace <"$work/out/trace" >"$work/text"

! grep -E '^ *[0-9]+(:| \{)' "$work/text" || die "the schema has no such field"
for line in 'next_comm: "hog"' 'sched_waking {' 'name: "hog"' 'type: TYPE_SLICE_BEGIN' 'name: "/web throttled"' \
	'name: "/web CPU limit"' 'double_counter_value: ' 'name: "sched decisions"' 'string_value: '; do
	grep -qF "$line" "$work/text" || die "the trace has no $line"
done
say "All $(grep -c '^packet' "$work/text") packets fit the schema of Perfetto $VERSION"
