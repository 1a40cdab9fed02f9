// Package needs compares what a memory snapshot was taken with to what a host has. A need is a name and a value, such
// as "architecture" and "amd64", that a host must match for the snapshot to resume there.
package needs

import (
	"crypto/sha256"
	"fmt"
	"io"
	"maps"
	"os"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/internal/text/printable"
	"github.com/sandbox/sandbox/provider"
)

// checkpointFormat is raised by a release that adds a need which earlier releases must not overlook. The names and
// values of needs are stored in snapshots, so they cannot be reworded.
const checkpointFormat = "1"

// cpuFeatures names the one need of which a host may have more than a snapshot asks for.
const cpuFeatures = "CPU features"

// OfHost returns the needs that the snapshots of every engine have, with this machine's values.
func OfHost(engineVersion string) map[string]string {
	return map[string]string{
		"the checkpoint's format": checkpointFormat,
		"engine":                  engineVersion,
		"architecture":            runtime.GOARCH,
		cpuFeatures:               readCPUFeatures(),
	}
}

// notInstructions are the flags in /proc/cpuinfo that say how the kernel runs the processor, and not what programs can
// use of it.
var notInstructions = []string{
	"hypervisor", "constant_tsc", "nonstop_tsc", "tsc_known_freq", "tsc_reliable", "rep_good", "nopl", "xtopology",
	"cpuid", "ht", "pti", "ibrs", "ibpb", "stibp", "ssbd", "ibrs_enhanced", "md_clear", "flush_l1d",
	"arch_capabilities", "arch_perfmon", "aperfmperf",
}

// readCPUFeatures returns the processor's features that programs can use, separated by spaces.
func readCPUFeatures() string {
	text, _ := os.ReadFile("/proc/cpuinfo") // without the file, no feature is known
	for line := range strings.Lines(string(text)) {
		name, list, _ := strings.Cut(line, ":")
		name = strings.TrimSpace(name)
		if name == "flags" || name == "Features" {
			return strings.Join(without(strings.Fields(list), notInstructions), " ")
		}
	}
	return ""
}

// without removes from words, in place, those that are in unwanted.
func without(words, unwanted []string) []string {
	return slices.DeleteFunc(words, func(word string) bool { return slices.Contains(unwanted, word) })
}

// Kernel returns the release of the host's kernel, or "" if that cannot be read.
func Kernel() string {
	release, _ := os.ReadFile("/proc/sys/kernel/osrelease")
	return strings.TrimSpace(string(release))
}

// Digest returns a short digest of the contents of the file at path.
func Digest(path string) (string, error) {
	file, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer file.Close()
	began := time.Now()
	info, err := file.Stat()
	if err != nil {
		return "", err
	}
	stamp := hostfs.StampOf(info)
	if known := lastDigest.Load(); known != nil && known.stamp == stamp {
		return known.digest, nil
	}
	hash := sha256.New()
	_, err = io.Copy(hash, file)
	digest := fmt.Sprintf("%.8x", hash.Sum(nil))
	if err == nil && stamp.SettledBy(began) {
		lastDigest.Store(&digested{stamp, digest})
	}
	return digest, err
}

// lastDigest caches the latest result of Digest, so that the same program is not read at each restore.
var lastDigest atomic.Pointer[digested]

// A digested is the digest of a file, and the stamp that the file had then.
type digested struct {
	stamp  hostfs.Stamp
	digest string
}

// Check returns [provider.ErrIncompatible], with each difference, if have falls short of wanted. It compares only the
// needs that are in have.
func Check(wanted, have map[string]string) error {
	var differences []string
	for _, name := range slices.Sorted(maps.Keys(have)) {
		switch {
		case name == cpuFeatures:
			absent := without(strings.Fields(wanted[name]), strings.Fields(have[name]))
			if len(absent) > 0 {
				differences = append(differences, "this CPU lacks "+strings.Join(absent, ", "))
			}
		case wanted[name] != have[name]:
			differences = append(differences, fmt.Sprintf("%s was %q and is %q", name, wanted[name], have[name]))
		}
	}
	if len(differences) == 0 {
		return nil
	}
	return fmt.Errorf("%w: %s", provider.ErrIncompatible, printable.Line(strings.Join(differences, "; ")))
}
