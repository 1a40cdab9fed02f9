package testenv

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
)

// ReadProc returns the contents of /proc/PID/name, or "" if the process has ended.
func ReadProc(pid int, name string) string {
	data, _ := os.ReadFile(fmt.Sprintf("/proc/%d/%s", pid, name))
	return string(data)
}

// Descendants lists all the processes below pid, each parent before its children.
func Descendants(pid int) (all []int) {
	threads, _ := os.ReadDir(fmt.Sprintf("/proc/%d/task", pid))
	for _, thread := range threads {
		for field := range strings.FieldsSeq(ReadProc(pid, "task/"+thread.Name()+"/children")) {
			child, _ := strconv.Atoi(field)
			all = append(all, child)
			all = append(all, Descendants(child)...)
		}
	}
	return all
}

// HostLeftovers lists the cgroups, loop devices, mounts and sockets that mention a sandbox.
func HostLeftovers(id string) (found []string) {
	_ = filepath.WalkDir("/sys/fs/cgroup", func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Name() == "sandbox-"+id {
			found = append(found, path)
		}
		return nil
	})
	backing, _ := filepath.Glob("/sys/block/loop*/loop/backing_file")
	for _, path := range append(backing, "/proc/self/mountinfo", "/proc/net/unix") {
		if data, _ := os.ReadFile(path); strings.Contains(string(data), id) {
			found = append(found, path)
		}
	}
	return found
}

// Kernel returns the path of the distribution's kernel that scripts/setup unpacks.
func Kernel(t testing.TB) string {
	t.Helper()
	found, _ := filepath.Glob(filepath.Join(toolsDir(), "kernel", "boot", "vmlinuz-*"))
	if len(found) == 0 {
		Skip(t, "there is no kernel; run scripts/setup")
	}
	return found[0]
}

// ProcessesOf lists a sandbox's processes on the host: first the supervisor, and then the supervisor's descendants.
func ProcessesOf(id string) []int {
	all, _ := filepath.Glob("/proc/[0-9]*")
	for _, dir := range all {
		pid, _ := strconv.Atoi(filepath.Base(dir))
		if ReadProc(pid, "cmdline") != "sandbox-agent\x00supervise\x00" {
			continue
		}
		files, _ := filepath.Glob(dir + "/fd/*")
		for _, file := range files {
			if path, _ := os.Readlink(file); strings.Contains(path, "/sandboxes/"+id+"/work/running") {
				return append([]int{pid}, Descendants(pid)...)
			}
		}
	}
	return nil
}

// Kill ends a process by its id, unless it has ended already.
func Kill(pid int) {
	process, err := os.FindProcess(pid)
	if err != nil {
		return
	}
	_ = process.Kill()
	_ = process.Release()
}
