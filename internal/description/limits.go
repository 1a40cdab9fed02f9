package description

import (
	"cmp"
	"fmt"
	"math"

	"github.com/sandbox/sandbox/provider"
)

// Unlimited is the value of a limit that asks for none.
const Unlimited = -1

// DefaultLimits returns the limits of a sandbox whose spec sets none.
func DefaultLimits() provider.Limits {
	return provider.Limits{Memory: 2 << 30, CPUs: 2, Processes: 1024, Disk: 10 << 30}
}

// A Limit is one field of [provider.Limits], so that all four can be treated alike.
type Limit struct {
	// Name and Format make the words that memory snapshots store, so neither can change.
	Name   string
	Format func(float64) string
	// Feature is what a provider declares if it can enforce the limit.
	Feature provider.Feature
	Get     func(provider.Limits) float64
	Set     func(*provider.Limits, float64)

	least, most float64
}

// Limits lists every Limit.
var Limits = []Limit{
	{
		Name: "memory", Format: FormatBytes, Feature: provider.MemoryLimit, least: 16 << 20, most: 1 << 50,
		Get: func(l provider.Limits) float64 { return float64(l.Memory) },
		Set: func(l *provider.Limits, v float64) { l.Memory = int64(v) },
	},
	{
		Name: "CPU", Format: FormatCount, Feature: provider.CPULimit, least: 0.01, most: 1 << 12,
		Get: func(l provider.Limits) float64 { return l.CPUs },
		Set: func(l *provider.Limits, v float64) { l.CPUs = v },
	},
	{
		Name: "process", Format: FormatCount, Feature: provider.ProcessLimit, least: 8, most: 1 << 19,
		Get: func(l provider.Limits) float64 { return float64(l.Processes) },
		Set: func(l *provider.Limits, v float64) { l.Processes = int(v) },
	},
	{
		Name: "disk", Format: FormatBytes, Feature: provider.DiskLimit, least: 1 << 20, most: 1 << 43,
		Get: func(l provider.Limits) float64 { return float64(l.Disk) },
		Set: func(l *provider.Limits, v float64) { l.Disk = int64(v) },
	},
}

// FormatCount formats a number of things.
func FormatCount(v float64) string { return fmt.Sprint(v) }

// FormatBytes formats a size in the largest unit that divides it.
func FormatBytes(v float64) string {
	units := []string{"bytes", "KiB", "MiB", "GiB", "TiB", "PiB"}
	for len(units) > 1 && v >= 1024 && math.Mod(v, 1024) == 0 {
		v /= 1024
		units = units[1:]
	}
	return fmt.Sprintf("%.0f %s", v, units[0])
}

// CheckLimits refuses a limit that is set and out of range.
func CheckLimits(asked provider.Limits) error {
	for _, l := range Limits {
		v := l.Get(asked)
		isInRange := l.least <= v && v <= l.most
		if v != 0 && v != Unlimited && !isInRange {
			return fmt.Errorf("a %s limit of %s is not between %s and %s",
				l.Name, l.Format(v), l.Format(l.least), l.Format(l.most))
		}
	}
	return nil
}

// LimitsOr returns asked, with each limit that it does not set taken from fallback.
func LimitsOr(asked, fallback provider.Limits) provider.Limits {
	for _, l := range Limits {
		l.Set(&asked, cmp.Or(l.Get(asked), l.Get(fallback)))
	}
	return asked
}

// EnforcedLimits returns what a provider is to enforce of the limits asked for, and the defaults that it cannot.
func EnforcedLimits(
	asked provider.Limits, caps provider.Capabilities,
) (enforced provider.Limits, unenforced []provider.Feature) {
	for _, l := range Limits {
		switch v := l.Get(asked); {
		case v == Unlimited:
		case v != 0:
			l.Set(&enforced, v)
		case caps.Has(l.Feature):
			l.Set(&enforced, l.Get(DefaultLimits()))
		default:
			unenforced = append(unenforced, l.Feature)
		}
	}
	return enforced, unenforced
}
