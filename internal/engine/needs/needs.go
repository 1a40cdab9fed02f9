// Package needs compares what a memory snapshot was taken with to what a host has.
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

// Names and values are stored in snapshots, so they cannot be reworded. A later release
// raises checkpointFormat if it adds a need that this one must not overlook.
const checkpointFormat = "1"

// A host may have more of these than a snapshot needs.
const cpuFeatures = "CPU features"

// OfHost returns what any engine's snapshot needs of this machine.
func OfHost(engineVersion string) map[string]string {
	return map[string]string{"the checkpoint's format": checkpointFormat, "engine": engineVersion, "architecture": runtime.GOARCH, cpuFeatures: readCPUFeatures()}
}

// These say how the kernel runs the processor, not what programs can use of it.
var notInstructions = []string{
	"hypervisor", "constant_tsc", "nonstop_tsc", "tsc_known_freq", "tsc_reliable", "rep_good", "nopl", "xtopology", "cpuid", "ht",
	"pti", "ibrs", "ibpb", "stibp", "ssbd", "ibrs_enhanced", "md_clear", "flush_l1d", "arch_capabilities", "arch_perfmon", "aperfmperf",
}

func readCPUFeatures() string {
	text, _ := os.ReadFile("/proc/cpuinfo") // without it, none is known
	for line := range strings.Lines(string(text)) {
		if name, list, _ := strings.Cut(line, ":"); slices.Contains([]string{"flags", "Features"}, strings.TrimSpace(name)) {
			return strings.Join(slices.DeleteFunc(strings.Fields(list), func(f string) bool { return slices.Contains(notInstructions, f) }), " ")
		}
	}
	return ""
}

// Kernel names the host's.
func Kernel() string {
	release, _ := os.ReadFile("/proc/sys/kernel/osrelease") // as above
	return strings.TrimSpace(string(release))
}

// Digest names a file's contents.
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

// lastDigest spares the same program from being read at each restore.
var lastDigest atomic.Pointer[digested]

type digested struct {
	stamp  hostfs.Stamp
	digest string
}

// Check names each way in which have falls short of wanted.
func Check(wanted, have map[string]string) error {
	var differences []string
	for _, name := range slices.Sorted(maps.Keys(have)) {
		switch {
		case name == cpuFeatures:
			present := strings.Fields(have[name])
			if absent := slices.DeleteFunc(strings.Fields(wanted[name]), func(f string) bool { return slices.Contains(present, f) }); len(absent) > 0 {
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
