//go:build linux

package guest

import (
	"fmt"
	"io"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/provider"
)

// cpuPeriod is the period of the cgroup's processor quota, in microseconds.
const cpuPeriod = 100_000

// LimitCgroup writes each of limits that is not zero to a cgroup v2 directory. An error names the controller.
func LimitCgroup(cgroup *os.File, limits provider.Limits) error {
	settings := []struct {
		controller string
		isSet      bool
		value      string
	}{
		{"memory", limits.Memory > 0, fmt.Sprint(limits.Memory)},
		{"pids", limits.Processes > 0, fmt.Sprint(limits.Processes)},
		{"cpu", limits.CPUs > 0, fmt.Sprintf("%d %d", int(limits.CPUs*cpuPeriod), cpuPeriod)},
	}
	for _, setting := range settings {
		if !setting.isSet {
			continue
		}
		if err := writeControl(cgroup, setting.controller+".max", setting.value); err != nil {
			return fmt.Errorf("the %s cgroup controller: %w", setting.controller, err)
		}
	}
	return nil
}

// openControl opens a file of a cgroup through the directory's descriptor, since no mount leads to the directory.
func openControl(cgroup *os.File, name string, flag int) (*os.File, error) {
	fd, err := unix.Openat(int(cgroup.Fd()), name, flag|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), name), nil
}

func writeControl(cgroup *os.File, name, value string) error {
	file, err := openControl(cgroup, name, unix.O_WRONLY)
	if err != nil {
		return err
	}
	defer file.Close()
	_, err = file.WriteString(value)
	return err
}

// readCounters reads a file of the workload's cgroup that has a name and a number on each line. A counter that cannot
// be read counts as zero.
func (f *forker) readCounters(name string) map[string]int {
	file, err := openControl(f.cgroup, name, unix.O_RDONLY)
	if err != nil {
		return nil
	}
	defer file.Close()
	text, _ := io.ReadAll(file)
	counters := map[string]int{}
	for line := range strings.Lines(string(text)) {
		var key string
		var value int
		_, _ = fmt.Sscan(line, &key, &value)
		counters[key] = value
	}
	return counters
}
