package firecracker

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"

	"github.com/sandbox/sandbox/internal/engine/needs"
)

// have names the disks too: the guest has parts of them in memory, and one that is
// made again is laid out differently. Snapshots store these names and values.
func (h *host) have(m *machine) (map[string]string, error) {
	have := needs.OfHost(h.versionText)
	release := append(strings.Split(needs.Kernel(), "."), "")
	have["kernel"], have["CPU model"] = release[0]+"."+release[1], ownCPUModel()
	for i, disk := range slices.Concat(m.layers, m.mounted) {
		id, err := disk.Identity()
		if have[diskNeed(i)] = id; err != nil {
			return nil, err
		}
	}
	return have, nil
}

func diskNeed(i int) string { return fmt.Sprint("cached disk ", i) }

var ownCPUModel = sync.OnceValue(func() string {
	text, _ := os.ReadFile("/proc/cpuinfo") // without it, none is known
	return cpuModel(string(text))
})

// cpuModel is needed beside the features, since a snapshot holds registers that only one model has.
func cpuModel(cpuinfo string) string {
	first, _, _ := strings.Cut(cpuinfo, "\n\n")
	var parts []string
	for line := range strings.Lines(first) {
		switch name, value, _ := strings.Cut(line, ":"); strings.TrimSpace(name) {
		case "vendor_id", "cpu family", "model", "CPU implementer", "CPU part":
			parts = append(parts, strings.TrimSpace(value))
		}
	}
	return strings.Join(parts, " ")
}
