//go:build linux

package limiter

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"os"
	"runtime"

	"golang.org/x/sys/unix"
)

// inodeCost is what tmpfs itself reckons for each file. It counts extended attributes as so many files too.
const inodeCost = 1 << 10

// ipcTables has, for each file of /proc/sysvipc, the bytes that one unit in a column stands for.
var ipcTables = map[string]map[string]int64{
	"shm": {"rss": 1, "swap": 1},
	"msg": {"cbytes": 1, "qnum": 64},
	"sem": {"nsems": 64},
}

// namespaces measures the memory that belongs to a container's namespaces, and to none of its processes.
type namespaces struct {
	tmpfs   []*os.File
	ipc     map[string]*os.File
	sockets *unixSockets
}

// openNamespaces opens the tmpfs mounts, sockets and System V tables of the guest whose first process is pid. It must
// run before the workload starts, while the paths in tmpfs still lead to what the runtime made.
func openNamespaces(pid int, tmpfs []string) (*namespaces, error) {
	n := &namespaces{ipc: map[string]*os.File{}}
	for _, path := range tmpfs {
		mount, err := os.OpenFile(procPath(pid, "root"+path), unix.O_PATH|unix.O_NOFOLLOW, 0)
		if err != nil {
			return nil, err
		}
		n.tmpfs = append(n.tmpfs, mount)
	}
	opened := make(chan error)
	go func() {
		runtime.LockOSThread() // and never unlocked, so the thread ends with the goroutine
		var err error
		if n.sockets, err = openUnixSockets(pid); err != nil {
			opened <- err
			return
		}
		opened <- n.openIPC(pid)
	}()
	return n, <-opened
}

// openIPC moves its thread into the guest's IPC namespace, and opens the System V tables there. An open table goes on
// showing that namespace to any thread.
func (n *namespaces) openIPC(pid int) error {
	namespace, err := os.Open(procPath(pid, "ns/ipc"))
	if err != nil {
		return err
	}
	defer namespace.Close()
	if err := unix.Setns(int(namespace.Fd()), unix.CLONE_NEWIPC); err != nil {
		return fmt.Errorf("enter the guest's IPC namespace: %w", err)
	}
	for name := range ipcTables {
		table, err := os.Open("/proc/sysvipc/" + name)
		if errors.Is(err, fs.ErrNotExist) {
			continue // the kernel has no System V IPC
		}
		if err != nil {
			return err
		}
		n.ipc[name] = table
	}
	return nil
}

// measure returns the bytes in pages of shared memory, and those in the kernel's own records.
func (n *namespaces) measure() (shared, kernelBytes int64) {
	queued, sockets := n.sockets.measure()
	kernelBytes = queued + sockets*inodeCost
	for _, mount := range n.tmpfs {
		var stat unix.Statfs_t
		if unix.Fstatfs(int(mount.Fd()), &stat) == nil && stat.Type == unix.TMPFS_MAGIC {
			shared += int64(stat.Blocks-stat.Bfree) * stat.Bsize
			kernelBytes += int64(stat.Files-stat.Ffree) * inodeCost
		}
	}
	for name, table := range n.ipc {
		text, _ := io.ReadAll(io.NewSectionReader(table, 0, math.MaxInt64))
		total, rows := sumColumns(text, ipcTables[name])
		kernelBytes += rows * inodeCost
		if name == "shm" {
			shared += total
		} else {
			kernelBytes += total
		}
	}
	return shared, kernelBytes
}

// sumColumns adds up the weighted columns of a table whose first line names them.
func sumColumns(text []byte, weights map[string]int64) (total, rows int64) {
	header, body, _ := bytes.Cut(text, []byte("\n"))
	names := bytes.Fields(header)
	for line := range bytes.Lines(body) {
		rows++
		values := bytes.Fields(line)
		for i, name := range names[:min(len(names), len(values))] {
			total += weights[string(name)] * number(values[i])
		}
	}
	return total, rows
}
