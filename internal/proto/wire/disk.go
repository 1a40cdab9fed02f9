package wire

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
)

// The calls to a [DiskAgent]. Any other agent refuses them as unsupported.
const (
	opStartFlushing op = "start-flushing"
	opStopFlushing  op = "stop-flushing"
	opTrim          op = "trim"
)

// MaxExtents bounds the answer to a trim, so that it fits in one value.
const MaxExtents = 100_000

// An Extent is a range of a disk, in bytes.
type Extent struct {
	_              struct{} `cbor:",toarray"`
	Offset, Length int64
}

// A DiskAgent is an [Agent] whose own kernel caches what is written to its disk.
type DiskAgent interface {
	// SetFlushing says whether what the guest writes must reach the disk before the host hears of it.
	SetFlushing(on bool)
	// FreezeDisk stops all writes to the disk until ThawDisk, and lists its free extents.
	// If it fails, the disk is not frozen.
	FreezeDisk() ([]Extent, error)
	ThawDisk() error
}

// Flushing keeps a [DiskAgent] informed of whether its files must outlast it. The zero value sends no calls.
type Flushing struct {
	// IsWanted, if set, is asked before each call that is not urgent.
	IsWanted func() bool

	// told is the setting that the guest was last sent. It is nil at first, since a guest from a memory snapshot may
	// have either setting.
	told atomic.Pointer[bool]
}

// update is called before each call, whose operation is next. It tells the guest if IsWanted has changed.
func (f *Flushing) update(ctx context.Context, c *Client, next op) error {
	if f.IsWanted == nil || next.isUrgent() || slices.Contains([]op{opStartFlushing, opStopFlushing}, next) {
		return nil
	}
	wanted := f.IsWanted()
	if told := f.told.Load(); told != nil && *told == wanted {
		return nil
	}
	change := opStopFlushing
	if wanted {
		change = opStartFlushing
	}
	// An agent of protocol 1, in a memory snapshot, writes out only when it ends.
	if err := c.do(ctx, request{Op: change}); err != nil && !errors.Is(err, errors.ErrUnsupported) {
		return err
	}
	f.told.Store(&wanted)
	return nil
}

// Trim calls discard with the free extents of the guest's disk, which stays frozen until discard returns. The extents
// come from the guest, and are not checked. If ctx ends first, the disk stays frozen.
func (c *Client) Trim(ctx context.Context, discard func([]Extent)) error {
	var free []Extent
	call, err := c.ask(ctx, request{Op: opTrim}, &free)
	if err != nil {
		return err
	}
	defer call.Close()
	discard(free)
	if err := call.sendValue(ctx, none{}); err != nil {
		return err
	}
	return call.recvValue(ctx, &none{})
}

// serveDisk serves req, if that is a call to a [DiskAgent] and guest is one.
func serveDisk(ctx context.Context, c *call, guest Agent, req request) (handled bool, _ error) {
	disk, hasDisk := guest.(DiskAgent)
	if !hasDisk {
		return false, nil
	}
	switch req.Op {
	case opStartFlushing, opStopFlushing:
		disk.SetFlushing(req.Op == opStartFlushing)
		return true, c.acknowledge(ctx, nil)
	case opTrim:
		return true, serveTrim(ctx, c, disk)
	}
	return false, nil
}

// serveTrim thaws the disk only when the host says that it has finished. A host that has merely lost the stream may
// still be discarding extents, and would destroy data that was written to them meanwhile.
func serveTrim(ctx context.Context, c *call, disk DiskAgent) error {
	free, err := disk.FreezeDisk()
	if err != nil {
		return err
	}
	if err := c.sendValue(ctx, free); err != nil {
		return err
	}
	if err := c.recvValue(ctx, &none{}); err != nil {
		return err
	}
	return c.acknowledge(ctx, disk.ThawDisk())
}
