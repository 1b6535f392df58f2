# `make` builds target/release/. Each target installs what it needs first; see scripts/setup.sh.

.PHONY: build shim arm64 kube demo demo-offload test test-more test-cluster soak fuzz bench shell lint install uninstall deb guest card

RELEASE = $(or $(CARGO_TARGET_DIR),target)/release
UNIT_TESTS = cargo test --release --locked --workspace
SHIM_FLAGS = -O2 -std=gnu11 -D_GNU_SOURCE -Wall -Wextra -fPIC -shared -pthread -fvisibility=hidden \
	-Iuserspace/hint/include

build:
	@scripts/setup.sh build
	cargo build --release --locked --workspace
	@cp --remove-destination "$$(scripts/agent.sh)" $(RELEASE)/
	@$(MAKE) --no-print-directory shim

shim:
	$(CC) $(SHIM_FLAGS) $(CFLAGS) userspace/verbs/*.c -o $(RELEASE)/libtrimtab_verbs.so -libverbs

arm64:
	@scripts/arm64.sh

kube:
	cargo build --release --locked --manifest-path cluster/Cargo.toml --target-dir $(RELEASE)/..

guest: build
	@scripts/setup.sh guest

card: guest
	@scripts/setup.sh card

demo-offload: card
	@scripts/demo-offload.sh

demo: guest
	@scripts/bench.sh demo

# ONLY="enclaves 6.16" runs only the guest tests whose name, boot or kernel has one of those words.
test: guest
	$(if $(ONLY),,$(UNIT_TESTS))
	@scripts/test.sh $(ONLY)

# PARTS="kernels soak" runs only those. docs/developing.md lists them.
PARTS = more $(SCRIPTED)
SCRIPTED = api perfetto cluster image
test-more: guest
	@$(if $(filter api,$(PARTS)),scripts/released.sh check)
	@$(if $(filter perfetto,$(PARTS)),scripts/setup.sh perfetto && scripts/perfetto.sh)
	@$(if $(filter-out $(SCRIPTED),$(PARTS)),scripts/test.sh $(filter-out $(SCRIPTED),$(PARTS)))
	@$(if $(filter cluster,$(PARTS)),scripts/cluster.sh)
	@$(if $(filter image,$(PARTS)),scripts/image.sh)

# SEED=N repeats the faults of an earlier run.
MINUTES = 20
soak: guest
	@SOAK_SECONDS=$$(($(MINUTES) * 60)) SEED=$(or $(SEED),$$(date +%s)) scripts/test.sh soak

fuzz: build
	PROPTEST_CASES=$(or $(CASES),20000) PROPTEST_RNG_SEED=$(or $(SEED),$$(date +%s)) $(UNIT_TESTS) --no-fail-fast

test-cluster: guest
	@scripts/cluster.sh

# SUITES="switching latency" runs only those.
bench: guest
	@scripts/setup.sh bench
	@scripts/bench.sh $(SUITES)

# GUEST="--kernel 6.16 --cpus 4" takes the options of scripts/guest.sh.
shell: guest
	@scripts/guest.sh $(GUEST)

lint:
	@scripts/setup.sh build lint
	@scripts/lint.sh

# It does not build, since root seldom has the user's Rust. PREFIX and DESTDIR work as usual.
install:
	@scripts/install.sh

uninstall:
	@scripts/install.sh --remove

# ARCH=arm64 packs for arm64 on an x86-64 machine.
deb: build
	@scripts/deb.sh 1 $(ARCH)
