//go:build linux

package limiter

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

const (
	// entryCost is about what the kernel keeps for each descriptor and each mapping.
	entryCost = 256
	// pipeCost is what a pipe can hold once its user has used up the kernel's allowance for larger ones.
	pipeCost = 8 << 10

	// maxMapsSize bounds what is read of one process's list of mappings, whose number and names a guest chooses.
	maxMapsSize = 32 << 20
	// unreadCost is the charge for a longer list. It is past any limit, since the rest could hide any amount.
	unreadCost = 1 << 42
)

// sharedMemoryDevice returns the device of the kernel's own tmpfs, which holds all shared memory that has no name.
var sharedMemoryDevice = sync.OnceValue(func() uint64 {
	var stat unix.Stat_t
	if fd, err := unix.MemfdCreate("sample", unix.MFD_CLOEXEC); err == nil { // otherwise a guest has none either
		_ = unix.Fstat(fd, &stat)
		_ = unix.Close(fd)
	}
	return stat.Dev
})

// sharedObjects are the objects of shared memory that one process keeps alive, by inode. An object has its pages
// whether or not any process has them resident, so a process's own figures miss them.
type sharedObjects struct {
	// open has a path under /proc for each file of memfd_create(2).
	open map[uint64]string
	// mapped has the furthest offset that is mapped of each such file, and of each anonymous shared mapping.
	mapped map[uint64]int64
	// kernelBytes is about the bytes that the kernel keeps for all the descriptors and mappings.
	kernelBytes int64
}

// readDescriptors fills h.open from the descriptors of a thread, and adds their cost to h.kernelBytes.
func (h *sharedObjects) readDescriptors(thread int) {
	h.open = map[uint64]string{}
	for fd := range eachNumberIn(procPath(thread, "fd")) {
		h.kernelBytes += entryCost
		path := procPath(thread, "fd/"+strconv.Itoa(fd))
		target, _ := os.Readlink(path)
		if strings.HasPrefix(target, "pipe:") {
			h.kernelBytes += pipeCost
		}
		if !strings.HasPrefix(target, "/memfd:") {
			continue
		}
		var stat unix.Stat_t
		if unix.Stat(path, &stat) == nil && stat.Dev == sharedMemoryDevice() {
			h.open[stat.Ino] = path
		}
	}
}

// sizeOfOpen returns the bytes in a file of sharedObjects.open, unless its descriptor has been closed since.
func sizeOfOpen(inode uint64, path string) (bytes int64, isOpen bool) {
	var stat unix.Stat_t
	if unix.Stat(path, &stat) != nil || stat.Ino != inode || stat.Dev != sharedMemoryDevice() {
		return 0, false
	}
	return stat.Blocks * 512, true
}

// readMappings fills h.mapped from the mappings of a thread, and adds their cost to h.kernelBytes.
func (h *sharedObjects) readMappings(thread int) {
	maps, err := os.Open(procPath(thread, "maps"))
	if err != nil {
		return
	}
	defer maps.Close()
	h.parseMappings(maps, sharedMemoryDevice())
}

// parseMappings does the work of readMappings, given a maps file and the sharedMemoryDevice. It holds no more than the
// start of one line at a time, since a guest chooses how long a line is.
func (h *sharedObjects) parseMappings(maps io.Reader, device uint64) {
	h.mapped = map[uint64]int64{}
	name := fmt.Appendf(nil, "%02x:%02x", unix.Major(device), unix.Minor(device))
	limited := &io.LimitedReader{R: maps, N: maxMapsSize}
	lines := bufio.NewReader(limited)
	for isStart := true; ; {
		part, err := lines.ReadSlice('\n')
		if isStart && len(part) > 0 {
			h.addMapping(part, name)
		}
		isStart = err == nil
		if err != nil && !errors.Is(err, bufio.ErrBufferFull) {
			break
		}
	}
	if limited.N == 0 {
		h.kernelBytes += unreadCost
	}
}

// addMapping reads a line of the form "start-end permissions offset major:minor inode name".
func (h *sharedObjects) addMapping(line, device []byte) {
	h.kernelBytes += entryCost
	if !bytes.Contains(line, device) {
		return
	}
	fields := strings.Fields(string(line))
	// System V segments are on the same device, and are counted from their own table.
	if len(fields) < 6 || fields[3] != string(device) || strings.HasPrefix(fields[5], "/SYSV") {
		return
	}
	start, end, _ := strings.Cut(fields[0], "-")
	inode, _ := strconv.ParseUint(fields[4], 10, 64)
	extent := min(hexadecimal(fields[2]), maxExtent) + hexadecimal(end) - hexadecimal(start)
	h.mapped[inode] = max(h.mapped[inode], min(extent, maxExtent))
}

// maxExtent keeps sums of extents from overflowing.
const maxExtent = 1 << 38

// hexadecimal parses a number in a maps file.
func hexadecimal(text string) int64 {
	n, _ := strconv.ParseInt(text, 16, 64) // a number that is too large gives the largest int64
	return n
}
