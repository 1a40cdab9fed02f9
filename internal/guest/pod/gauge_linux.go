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

// findGauge returns nil if all that can be seen is the node's.
func findGauge(s podconfig.Settings) guest.Gauge {
	switch own := cgroup.OfContainer(); {
	case s.SharesKernel && own.Unreclaimable() > 0:
		return cgroupGauge{own}
	case s.SharesKernel:
		return nil
	}
	return kernelGauge{}
}

type cgroupGauge struct{ *cgroup.Group }

func (g cgroupGauge) Usage() provider.Usage {
	return provider.Usage{CPU: g.CPUTime(), Memory: g.Held()}
}

// A kernelGauge is for a Pod that has a kernel to itself.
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
	text, _ := os.ReadFile("/proc/meminfo") // then nothing is counted, and the Pod's limit holds alone
	for line := range strings.Lines(string(text)) {
		var name string
		var kibibytes int64
		if _, err := fmt.Sscan(line, &name, &kibibytes); err == nil && (name == "AnonPages:" || name == "Shmem:") {
			total += kibibytes << 10
		}
	}
	return total
}
