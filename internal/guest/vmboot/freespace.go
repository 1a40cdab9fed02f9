//go:build linux

package vmboot

import (
	"cmp"
	"math"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/proto/wire"
)

// These are described in ioctl_getfsmap(2).
const (
	ioctlGetFSMap    = 0xc0c0583b // FS_IOC_GETFSMAP
	flagSpecialOwner = 0x10       // FMR_OF_SPECIAL_OWNER
	flagLast         = 0x20       // FMR_OF_LAST
	ownerFree        = 1          // FMR_OWN_FREE
)

// An fsMapRecord is a struct fsmap.
type fsMapRecord struct {
	device, flags                   uint32
	physical, owner, offset, length uint64
	_                               [3]uint64
}

// An fsMapQuery is a struct fsmap_head, with room for the records of one answer.
type fsMapQuery struct {
	_               [2]uint32
	capacity, count uint32
	_               [6]uint64
	low, high       fsMapRecord
	records         [4096]fsMapRecord
}

// freeExtents lists the free space of the filesystem that holds fd, or the largest parts if there are too many.
func freeExtents(fd int) ([]wire.Extent, error) {
	query := &fsMapQuery{high: fsMapRecord{
		device: math.MaxUint32, flags: math.MaxUint32,
		physical: math.MaxUint64, owner: math.MaxUint64, offset: math.MaxUint64,
	}}
	query.capacity = uint32(len(query.records))
	var free []wire.Extent
	for {
		_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), ioctlGetFSMap, uintptr(unsafe.Pointer(query)))
		if errno != 0 {
			return nil, errno
		}
		records := query.records[:query.count]
		for _, record := range records {
			if record.flags&flagSpecialOwner != 0 && record.owner == ownerFree {
				free = append(free, wire.Extent{Offset: int64(record.physical), Length: int64(record.length)})
			}
		}
		if len(free) > wire.MaxExtents {
			slices.SortFunc(free, func(a, b wire.Extent) int { return cmp.Compare(b.Length, a.Length) })
			free = free[:wire.MaxExtents]
		}
		if len(records) == 0 {
			return free, nil
		}
		last := records[len(records)-1]
		if last.flags&flagLast != 0 || last.physical <= query.low.physical {
			return free, nil
		}
		query.low = last
	}
}
