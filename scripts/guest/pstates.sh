#!/usr/bin/env bash
# Compiles an ACPI table that gives each CPU the frequencies 3,000, 2,000 and 800 MHz. The kernel's
# acpi-cpufreq and its governors then act, though the CPUs' speed stays as it is.
# Usage: pstates.sh CPUS FILE.aml

# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/../lib.sh"

"$ROOT/scripts/setup.sh" pstates
port() { echo "ResourceTemplate () { Register (SystemIO, 8, 0, $1) }"; }
# MHz, mW, two latencies in µs, and the values of the control and the status port.
state() { echo "Package () { $1, $1, 10, 10, $2, $2 }"; }
{
	echo 'DefinitionBlock ("", "SSDT", 2, "GUEST", "PSTATES", 1) {'
	for cpu in $(seq 0 $(($1 - 1))); do
		name=$(printf '\\_SB.CPUS.C%03X' "$cpu")
		echo "External ($name, ProcessorObj) Scope ($name) {"
		echo "Name (_PCT, Package () { $(port 0xB80), $(port 0xB82) }) Name (_PPC, 0)"
		echo "Name (_PSS, Package () { $(state 3000 0), $(state 2000 1), $(state 800 2) }) }"
	done
	echo '}'
} >"${2%.aml}.asl"
iasl "${2%.aml}.asl" >/dev/null
