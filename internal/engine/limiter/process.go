//go:build linux

package limiter

import (
	"bytes"
	"iter"
	"os"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"
)

// taskCost is about what the kernel keeps for each thread: its stack and its bookkeeping.
const taskCost = 32 << 10

// A process is what the status file in /proc says about one process. Sizes are in bytes.
type process struct {
	pid int
	// thread is the id of a thread that is alive. That is pid, unless the first thread has exited before the others.
	thread  int
	threads int
	// private is its anonymous memory, resident or swapped, and shared the shared memory that it has resident.
	// Both have the whole of each page that other processes map too.
	private, shared int64
	pageTables      int64
	// hasMemory is false for a zombie, and for a process that has been killed and is about to free it all.
	hasMemory bool
	// isNested says that the process is in a PID namespace below ours, as the runtime's own commands are not.
	isNested bool
}

// procPath returns the path of a file in a process's directory in /proc.
func procPath(pid int, name string) string { return "/proc/" + strconv.Itoa(pid) + "/" + name }

// readProcess reads the status of a process. If its first thread has exited, the memory is read through another
// thread.
func readProcess(pid int) process {
	p := readStatus(pid)
	if p.hasMemory || p.threads < 2 {
		return p
	}
	for _, thread := range numbersIn(procPath(pid, "task")) {
		if alive := readStatus(thread); alive.hasMemory {
			alive.pid = pid
			return alive
		}
	}
	return p
}

// readStatus reads the status file of one thread.
func readStatus(thread int) process {
	text, _ := os.ReadFile(procPath(thread, "status"))
	p := parseStatus(text)
	p.pid = thread
	p.thread = thread
	return p
}

// parseStatus decodes a status file.
func parseStatus(text []byte) process {
	p := process{
		threads:    int(number(field(text, "Threads"))),
		private:    size(text, "RssAnon") + size(text, "VmSwap") + size(text, "HugetlbPages"),
		shared:     size(text, "RssShmem"),
		pageTables: size(text, "VmPTE"),
		isNested:   bytes.ContainsRune(field(text, "NSpid"), '\t'),
	}
	pending, _ := strconv.ParseUint(string(field(text, "ShdPnd")), 16, 64)
	isKilled := pending&(1<<(unix.SIGKILL-1)) != 0
	p.hasMemory = field(text, "VmPTE") != nil && !isKilled
	return p
}

// field returns the value in a line "name: value" other than the first, or nil.
// The kernel escapes newlines in a process's name, so that cannot pass for a line.
func field(text []byte, name string) []byte {
	_, rest, found := bytes.Cut(text, []byte("\n"+name+":"))
	if !found {
		return nil
	}
	value, _, _ := bytes.Cut(rest, []byte("\n"))
	return bytes.TrimSpace(value)
}

// size returns a field that is given in kB, as bytes.
func size(text []byte, name string) int64 {
	return number(bytes.TrimSuffix(field(text, name), []byte(" kB"))) << 10
}

// number parses a decimal number. Anything else counts as zero.
func number(text []byte) int64 {
	n, _ := strconv.ParseInt(string(text), 10, 64)
	return n
}

// numbersIn returns the names in a directory that are numbers.
func numbersIn(path string) []int { return slices.Collect(eachNumberIn(path)) }

// eachNumberIn is numbersIn for a directory whose size a guest chooses.
func eachNumberIn(path string) iter.Seq[int] {
	return func(yield func(int) bool) {
		dir, err := os.Open(path)
		if err != nil {
			return
		}
		defer dir.Close()
		for err == nil {
			var names []string
			names, err = dir.Readdirnames(1024)
			for _, name := range names {
				if n, err := strconv.Atoi(name); err == nil && !yield(n) {
					return
				}
			}
		}
	}
}

// listProcesses returns the sandbox's processes in order of their ids. first is the id of the guest's first process.
func listProcesses(first int) []process {
	var all []process
	for _, pid := range numbersIn("/proc") {
		if pid == os.Getpid() {
			continue
		}
		if p := readProcess(pid); p.isNested || pid == first {
			all = append(all, p)
		}
	}
	return all
}

// countTasks returns how many threads the processes have together.
func countTasks(processes []process) (tasks int) {
	for _, p := range processes {
		tasks += p.threads
	}
	return tasks
}

// byAddressSpace groups the processes that have memory by their address space. A child of vfork has its
// parent's until it runs a program, and /proc shows the whole of it for each of them.
func byAddressSpace(processes []process) [][]process {
	var spaces [][]process
	for _, p := range processes {
		if !p.hasMemory {
			continue
		}
		at, found := slices.BinarySearchFunc(spaces, p, func(space []process, p process) int {
			return compareAddressSpaces(space[0].thread, p.thread)
		})
		if found {
			spaces[at] = append(spaces[at], p)
		} else {
			spaces = slices.Insert(spaces, at, []process{p})
		}
	}
	return spaces
}

// compareAddressSpaces orders two threads by kcmp(2). Those that it cannot compare are taken to differ.
func compareAddressSpaces(a, b int) int {
	const kcmpVM, same, greater = 1, 0, 2
	order, _, errno := unix.Syscall6(unix.SYS_KCMP, uintptr(a), uintptr(b), kcmpVM, 0, 0, 0)
	switch {
	case errno == 0 && order == same:
		return 0
	case errno == 0 && order == greater:
		return 1
	}
	return -1
}

// proportional returns p with each page divided among the processes that map it. It walks p's page tables,
// which takes some milliseconds for each GiB.
func (p process) proportional() process {
	text, err := os.ReadFile(procPath(p.thread, "smaps_rollup"))
	if err != nil {
		return readProcess(p.pid) // the process has ended, or runs a program that we may not read
	}
	p.private = size(text, "Pss_Anon") + size(text, "SwapPss") + size(text, "Private_Hugetlb")
	p.shared = size(text, "Pss_Shmem")
	return p
}
