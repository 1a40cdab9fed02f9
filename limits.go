package sandbox

import (
	"fmt"
	"math"

	"github.com/sandbox/sandbox/provider"
)

// Unlimited is the value of a field of [Limits] that asks for no limit.
const Unlimited = -1

// DefaultLimits returns the limits of a sandbox whose [Spec] sets none.
func DefaultLimits() Limits {
	return Limits{Memory: 2 << 30, CPUs: 2, Processes: 1024, Disk: 10 << 30}
}

// A limit is one field of [Limits], so that all four can be treated alike.
type limit struct {
	name        string
	feature     Feature
	least, most float64
	format      func(float64) string
	get         func(Limits) float64
	set         func(*Limits, float64)
}

var limits = []limit{
	{
		"memory", provider.MemoryLimit, 16 << 20, 1 << 50, formatBytes,
		func(l Limits) float64 { return float64(l.Memory) }, func(l *Limits, v float64) { l.Memory = int64(v) },
	},
	{
		"CPU", provider.CPULimit, 0.01, 1 << 12, formatCount,
		func(l Limits) float64 { return l.CPUs }, func(l *Limits, v float64) { l.CPUs = v },
	},
	{
		"process", provider.ProcessLimit, 8, 1 << 19, formatCount,
		func(l Limits) float64 { return float64(l.Processes) }, func(l *Limits, v float64) { l.Processes = int(v) },
	},
	{
		"disk", provider.DiskLimit, 1 << 20, 1 << 43, formatBytes,
		func(l Limits) float64 { return float64(l.Disk) }, func(l *Limits, v float64) { l.Disk = int64(v) },
	},
}

func formatCount(v float64) string { return fmt.Sprint(v) }

func formatBytes(v float64) string {
	units := []string{"bytes", "KiB", "MiB", "GiB", "TiB", "PiB"}
	for len(units) > 1 && v >= 1024 && math.Mod(v, 1024) == 0 {
		v, units = v/1024, units[1:]
	}
	return fmt.Sprintf("%.0f %s", v, units[0])
}

func checkLimits(asked Limits) error {
	for _, l := range limits {
		if v := l.get(asked); v != 0 && v != Unlimited && !(l.least <= v && v <= l.most) {
			return fmt.Errorf("a %s limit of %s is not between %s and %s", l.name, l.format(v), l.format(l.least), l.format(l.most))
		}
	}
	return nil
}

// settleLimits returns what a provider is to enforce, and the defaults that it cannot.
func settleLimits(asked Limits, caps Capabilities) (enforced Limits, unenforced []Feature) {
	for _, l := range limits {
		switch v := l.get(asked); {
		case v == Unlimited:
		case v != 0:
			l.set(&enforced, v)
		case caps.Has(l.feature):
			l.set(&enforced, l.get(DefaultLimits()))
		default:
			unenforced = append(unenforced, l.feature)
		}
	}
	return enforced, unenforced
}

// allowNewLimits removes from have, which is from needsOf, each limit that a memory image was saved without and
// can be given at a resume. A container's memory and processes are bounded from outside it, while a microVM
// has the size that it booted with.
func allowNewLimits(have map[string]string, saved Limits, isolation Isolation) {
	for _, l := range limits {
		isOutside := l.feature == provider.MemoryLimit || l.feature == provider.ProcessLimit
		if isOutside && l.get(saved) == 0 && (isolation == Container || isolation == UserKernel) {
			delete(have, "the "+l.name+" limit")
		}
	}
}
