package firecracker

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"

	"github.com/sandbox/sandbox/internal/engine/needs"
)

// currentNeeds returns what a memory snapshot of m needs of the host that restores it. That includes the very same
// disks: the guest has parts of them in memory, and a disk that is built again is laid out differently. Snapshots
// store these names and values, so they must never change.
func (h *host) currentNeeds(m *machine) (map[string]string, error) {
	current := needs.OfHost(h.versionText)
	major, rest, _ := strings.Cut(needs.Kernel(), ".")
	minor, _, _ := strings.Cut(rest, ".")
	current["kernel"] = major + "." + minor
	current["CPU model"] = ownCPUModel()
	for i, disk := range slices.Concat(m.layers, m.mounted) {
		id, err := disk.Identity()
		if err != nil {
			return nil, err
		}
		current[diskNeed(i)] = id
	}
	return current, nil
}

// diskNeed returns the name of the need that identifies read-only disk number i.
func diskNeed(i int) string { return fmt.Sprint("cached disk ", i) }

var ownCPUModel = sync.OnceValue(func() string {
	text, _ := os.ReadFile("/proc/cpuinfo") // without the file, the model is empty
	return cpuModel(string(text))
})

// cpuModel identifies the first processor in the text of /proc/cpuinfo. Equal features are not enough for a restore,
// since a snapshot holds registers that only one model has.
func cpuModel(cpuinfo string) string {
	first, _, _ := strings.Cut(cpuinfo, "\n\n")
	var parts []string
	for line := range strings.Lines(first) {
		name, value, _ := strings.Cut(line, ":")
		switch strings.TrimSpace(name) {
		case "vendor_id", "cpu family", "model", "CPU implementer", "CPU part":
			parts = append(parts, strings.TrimSpace(value))
		}
	}
	return strings.Join(parts, " ")
}
