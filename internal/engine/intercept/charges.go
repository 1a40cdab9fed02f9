//go:build linux

package intercept

import (
	"encoding/binary"

	"golang.org/x/sys/unix"
)

const (
	// blockSize is also the least that a file counts for, which bounds how many there can be.
	blockSize = 4096
	// nameSize is the most that one more name takes in a directory.
	nameSize = 512
	// maxOffset is above any limit, and keeps sums from overflowing.
	maxOffset = 1 << 60
	// maxVectors is the kernel's bound on the buffers of one write.
	maxVectors = 1024
)

// roundUp rounds bytes up to whole blocks.
func roundUp(bytes int64) int64 { return (bytes + blockSize - 1) &^ (blockSize - 1) }

// allocated returns the bytes that a file takes on the disk.
func allocated(stat *unix.Statx_t) int64 { return int64(stat.Blocks) * 512 }

// writeCost returns the most by which a write can grow the file. That is zero for a write that only replaces data.
func (f *file) writeCost(offset, length uint64) int64 {
	if length == 0 {
		return 0
	}
	start := int64(min(offset, maxOffset)) &^ (blockSize - 1)
	end := roundUp(int64(min(offset, maxOffset) + min(length, maxOffset)))
	size := int64(f.stat.Size)
	if allocated(&f.stat) >= size { // the file has no holes
		start = max(start, roundUp(size))
	}
	return max(0, end-start)
}

// change answers a call that changes the file which the caller's descriptor fd refers to, and adds at most extra
// bytes.
func (h *handler) change(c *call, fd int, extra int64) reply {
	f, err := h.openFD(c, fd)
	if err != nil {
		return replyToOpenError(err)
	}
	defer f.close()
	if err := h.prepareChange(c, f); err != nil {
		return finish(err)
	}
	return proceedUnless(h.reserve(extra))
}

// fchmod answers fchmod(fd, mode).
func (h *handler) fchmod(c *call) reply { return h.change(c, c.intArg(0), 0) }

// mkdirat answers mkdirat(dir, name, ...) and mknodat(dir, name, ...).
func (h *handler) mkdirat(c *call) reply { return h.change(c, c.intArg(0), blockSize) }

// symlinkat answers symlinkat(target, dir, name).
func (h *handler) symlinkat(c *call) reply { return h.change(c, c.intArg(1), blockSize) }

// linkat answers linkat(oldDir, oldPath, newDir, newName, flags).
func (h *handler) linkat(c *call) reply {
	f, err := h.openAt(c, 0)
	if err != nil {
		return replyToOpenError(err)
	}
	defer f.close()
	if err := h.prepareChange(c, f); err != nil {
		return finish(err)
	}
	name, ok := c.nameArg(3)
	if !h.Rootless || !ok || !isPlainName(name) {
		return h.change(c, c.intArg(2), nameSize)
	}
	dir, err := h.openFD(c, c.intArg(2))
	if err != nil {
		return replyToOpenError(err)
	}
	defer dir.close()
	if err := h.prepareChange(c, dir); err != nil {
		return finish(err)
	}
	if err := h.reserve(nameSize); err != nil {
		return finish(err)
	}
	if err := c.checkAlive(); err != nil {
		return finish(err)
	}
	return finish(h.link(f, dirEntry{dir, name}))
}

// openat answers openat(dir, path, flags, mode), for a file that is to be made or written.
func (h *handler) openat(c *call) reply {
	flags := c.intArg(2)
	if flags&unix.O_CREAT != 0 {
		return h.change(c, c.intArg(0), blockSize)
	}
	f, err := h.openAt(c, 0)
	if err != nil {
		return replyToOpenError(err)
	}
	defer f.close()
	if flags&unix.O_TRUNC == 0 {
		return proceedUnless(h.prepareChange(c, f))
	}
	if _, isSplit := h.splitState(f); isSplit || f.stat.Nlink > 1 { // otherwise no contents are copied up
		if err := h.prepareChange(c, f); err != nil {
			return finish(err)
		}
	}
	return h.shrink(c)
}

// shrink answers the calls that may free space. They always proceed.
func (h *handler) shrink(*call) reply {
	h.usage.mayHaveShrunk = true
	return proceed
}

// pwrite answers pwrite64(fd, buffer, length, offset).
func (h *handler) pwrite(c *call) reply { return h.write(c, c.args[3], c.args[2]) }

// pwritev answers pwritev2(fd, vectors, count, offset, ...).
func (h *handler) pwritev(c *call) reply {
	const vectorSize, lengthOffset = 16, 8
	vectors := c.read(c.args[1], make([]byte, min(c.args[2], maxVectors)*vectorSize))
	var length uint64
	for ; len(vectors) >= vectorSize; vectors = vectors[vectorSize:] {
		length += min(binary.NativeEndian.Uint64(vectors[lengthOffset:]), maxOffset/maxVectors)
	}
	return h.write(c, c.args[3], length)
}

// write answers a call that writes length bytes at offset, to the file in its first argument.
func (h *handler) write(c *call, offset, length uint64) reply {
	f, err := h.openCounted(c)
	if err != nil {
		return replyToOpenError(err)
	}
	defer f.close()
	cost := f.writeCost(offset, length)
	if !h.hasRoomFor(cost) && f.hasDataAt(offset, length) {
		return proceed
	}
	return proceedUnless(h.reserve(cost))
}

// hasDataAt reports whether a range of a regular file has no hole. It is slower than writeCost, and more exact.
func (f *file) hasDataAt(offset, length uint64) bool {
	if offset >= f.stat.Size || length > f.stat.Size-offset {
		return false
	}
	fd, err := unix.Open(f.path(), unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return false
	}
	defer unix.Close(fd)
	hole, err := unix.Seek(fd, int64(offset), unix.SEEK_HOLE)
	return err == nil && uint64(hole) >= offset+length
}

// fallocate answers fallocate(fd, mode, offset, length). It allocates the space itself: that takes no time, so calls
// that had only been allowed could together fill a disk before a measurement had seen the first.
func (h *handler) fallocate(c *call) reply {
	f, err := h.openCounted(c)
	if err != nil {
		return replyToOpenError(err)
	}
	defer f.close()
	if err := h.reserve(f.writeCost(c.args[2], c.args[3])); err != nil {
		return finish(err)
	}
	fd, err := c.copyFD(f.callerFD)
	if err != nil {
		return finish(err)
	}
	defer unix.Close(fd)
	return finish(unix.Fallocate(fd, uint32(c.args[1]), int64(c.args[2]), int64(c.args[3])))
}

// openCounted opens the regular file in a call's first argument, if that counts toward the limit.
func (h *handler) openCounted(c *call) (*file, error) {
	if h.Limit == 0 {
		return nil, errNotOnOverlay
	}
	f, err := h.openAnyFD(c, c.intArg(0))
	if err != nil {
		return nil, err
	}
	if !f.is(unix.S_IFREG) || f.mount == nil && !h.isFilestore(f.path(), &f.stat) {
		f.close()
		return nil, errNotOnOverlay
	}
	return f, nil
}

// fstatfs answers fstatfs(fd, result) with the limit in place of the size of the host's disk.
func (h *handler) fstatfs(c *call) reply {
	if h.Limit == 0 {
		return proceed
	}
	f, err := h.openFD(c, c.intArg(0))
	if err != nil {
		return replyToOpenError(err)
	}
	defer f.close()
	var result unix.Statfs_t
	if err := unix.Fstatfs(f.fd, &result); err != nil {
		return finish(err)
	}
	if h.usage.isOld() {
		h.remeasure()
	}
	onHost := result.Bavail * uint64(result.Bsize) / blockSize
	free := uint64(max(0, h.Limit-h.usage.estimate()) / blockSize)
	result.Bsize = blockSize
	result.Frsize = blockSize
	result.Blocks = uint64(h.Limit / blockSize)
	result.Bfree = free
	result.Bavail = min(free, onHost)
	result.Files = result.Blocks
	result.Ffree = free
	return finish(c.write(c.args[1], bytesOf(&result)))
}
