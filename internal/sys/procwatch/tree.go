//go:build linux

package procwatch

import (
	"cmp"
	"fmt"
	"os"
	"strconv"
	"strings"
)

// lastNumber returns the last number on the named line of a status file, or zero.
func lastNumber(status []byte, name string) int {
	_, rest, _ := strings.Cut(string(status), "\n"+name+":")
	line, _, _ := strings.Cut(rest, "\n")
	n, _ := strconv.Atoi(line[strings.LastIndexByte(line, '\t')+1:])
	return n
}

// innerPID returns a process's id in its own namespace, given its status file. gVisor has no NSpid line, and there the
// watcher is in the same namespace.
func innerPID(status []byte) int {
	return cmp.Or(lastNumber(status, "NSpid"), lastNumber(status, "Pid"))
}

// InnerPID returns the id that a process has in its own PID namespace, or zero if the process has gone.
func InnerPID(pid int) int {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	return innerPID(status)
}

// Children returns the ids of a process's children.
func Children(pid int) (all []int) {
	tasks := fmt.Sprintf("/proc/%d/task/", pid)
	threads, _ := os.ReadDir(tasks) // a process that has gone has none
	for _, thread := range threads {
		children, _ := os.ReadFile(tasks + thread.Name() + "/children")
		for field := range strings.FieldsSeq(string(children)) {
			if child, err := strconv.Atoi(field); err == nil {
				all = append(all, child)
			}
		}
	}
	return all
}

// Descendants returns the ids of all processes below pid, the nearest first.
func Descendants(pid int) []int {
	const most = 1 << 16 // processes may multiply as fast as they are listed
	all := Children(pid)
	for i := 0; i < len(all) && len(all) < most; i++ {
		all = append(all, Children(all[i])...)
	}
	return all
}
