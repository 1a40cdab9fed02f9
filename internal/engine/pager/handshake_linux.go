package pager

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"net"
	"os"

	"golang.org/x/sys/unix"
)

// maxHandshake is ample for the few regions that a machine has.
const maxHandshake = 4 << 10

var errHandshake = errors.New("the monitor's request for memory is malformed")

// A region is a part of the image, and where the monitor has mapped that part.
type region struct {
	Address  uint64 `json:"base_host_virt_addr"`
	Size     uint64 `json:"size"`
	Offset   uint64 `json:"offset"`
	PageSize uint64 `json:"page_size"`
}

// accept takes one connection, and returns what the monitor sends on it. It closes listener.
func accept(ctx context.Context, listener *net.UnixListener, imageSize uint64) (userfault, []region, error) {
	defer listener.Close()
	defer context.AfterFunc(ctx, func() { listener.Close() })()
	conn, err := listener.AcceptUnix()
	if err != nil {
		return 0, nil, err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()

	text := make([]byte, maxHandshake)
	control := make([]byte, unix.CmsgLen(4)) // the kernel drops the descriptors that have no room
	n, controlSize, _, _, err := conn.ReadMsgUnix(text, control)
	if err != nil {
		return 0, nil, err
	}
	messages, err := unix.ParseSocketControlMessage(control[:controlSize])
	if err != nil || len(messages) != 1 {
		return 0, nil, errHandshake
	}
	fds, err := unix.ParseUnixRights(&messages[0])
	if err != nil || len(fds) != 1 {
		return 0, nil, errHandshake
	}
	regions, isValid := parseRegions(text[:n], imageSize)
	if !isValid || !isUserfault(fds[0]) {
		unix.Close(fds[0])
		return 0, nil, errHandshake
	}
	return userfault(fds[0]), regions, nil
}

// isUserfault keeps the pager's requests from any other kind of file, to which they might mean something else.
func isUserfault(fd int) bool {
	kind, err := os.Readlink(fmt.Sprint("/proc/self/fd/", fd))
	return err == nil && kind == "anon_inode:[userfaultfd]"
}

// parseRegions accepts only whole pages that cover the image exactly, in its order.
func parseRegions(text []byte, imageSize uint64) (regions []region, isValid bool) {
	if json.Unmarshal(text, &regions) != nil || len(regions) == 0 {
		return nil, false
	}
	var offset uint64
	for _, r := range regions {
		isAligned := r.PageSize == pageSize && r.Address%pageSize == 0 && r.Size%pageSize == 0
		fits := r.Size > 0 && r.Size <= imageSize-offset && r.Address <= math.MaxUint64-r.Size
		if !isAligned || !fits || r.Offset != offset {
			return nil, false
		}
		offset += r.Size
	}
	return regions, offset == imageSize
}
