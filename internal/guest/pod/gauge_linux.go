package pod

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/sandbox/sandbox/internal/engine/cgroup"
	"github.com/sandbox/sandbox/internal/guest"
	"github.com/sandbox/sandbox/internal/proto/podconfig"
	"github.com/sandbox/sandbox/internal/sys/procstat"
	"github.com/sandbox/sandbox/provider"
)

// findGauge chooses how the agent measures the Pod. It returns nil if only the node's figures can be seen.
func findGauge(s podconfig.Settings) guest.Gauge {
	if !s.SharesKernel {
		return kernelGauge{}
	}
	if own := cgroup.OfContainer(); own.Unreclaimable() > 0 {
		return cgroupGauge{own}
	}
	return nil
}

// A cgroupGauge reads the container's cgroup, in a Pod that shares the node's kernel.
type cgroupGauge struct{ *cgroup.Group }

func (g cgroupGauge) Usage() provider.Usage {
	return provider.Usage{CPU: g.CPUTime(), Memory: g.NonCacheMemory()}
}

// A kernelGauge reads /proc, in a Pod that has a kernel to itself.
type kernelGauge struct{}

func (kernelGauge) OOMKills() int { return 0 }

func (g kernelGauge) Usage() provider.Usage {
	usage := provider.Usage{Memory: g.Unreclaimable()}
	processes, _ := filepath.Glob("/proc/[0-9]*") // the pattern is valid
	for _, dir := range processes {
		usage.CPU += procstat.Read(dir).CPU
	}
	return usage
}

func (kernelGauge) Unreclaimable() (total int64) {
	text, _ := os.ReadFile("/proc/meminfo") // without the file nothing is counted, and only the Pod's limit holds
	for line := range strings.Lines(string(text)) {
		var name string
		var kibibytes int64
		if _, err := fmt.Sscan(line, &name, &kibibytes); err != nil {
			continue
		}
		if name == "AnonPages:" || name == "Shmem:" {
			total += kibibytes << 10
		}
	}
	return total
}
