package remote

import (
	"context"
	"errors"
	"os"
	"sync"
	"time"

	"github.com/sandbox/sandbox/internal/proto/via"
	"github.com/sandbox/sandbox/internal/proto/wire"
	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/provider"
)

// closeTimeout is how long Close waits for a far side that may be out of reach. Reclaim then tries again.
const closeTimeout = 30 * time.Second

// An instance is a sandbox on the far side. It has each optional interface of the contract but [provider.Outliver],
// and the far side refuses what its engine lacks.
type instance struct {
	*session
	id     via.Sandbox
	dirs   provider.Dirs
	record record
	info   provider.Info
	// memoryLimit is the highest that the sandbox has had. The contract keeps Resize and Checkpoint apart.
	memoryLimit int64

	done    chan struct{}
	err     error // set before done is closed
	closing sync.Once
}

func (i *instance) Info() provider.Info   { return i.info }
func (i *instance) Done() <-chan struct{} { return i.done }

func (i *instance) Err() error {
	select {
	case <-i.done:
		return i.err
	default:
		return nil
	}
}

func (i *instance) Close() error {
	i.closing.Do(func() { i.end(i.record.wantsFiles(i.dirs)) })
	<-i.done
	return nil
}

// end stops the sandbox and ends the session. What it cannot do is left to Reclaim, which the record then tells.
func (i *instance) end(keepFiles bool) {
	ctx, cancel := context.WithTimeout(context.Background(), closeTimeout)
	defer cancel()
	if err := i.do(ctx, via.CallEnd, via.End{Sandbox: i.id, Keep: keepFiles}); err == nil && !keepFiles {
		_ = removeRecord(i.dirs) // it would only make Reclaim ask again
	}
	i.close()
}

// OpenEgress implements [provider.Networker].
func (i *instance) OpenEgress(ctx context.Context, gateway provider.Gateway) error {
	i.outbound.Gateway.Store(&gateway)
	return i.do(ctx, via.CallEgress, via.Egress{Authority: gateway.Authority, Sandbox: gateway.Sandbox})
}

// ReportRefusals implements [provider.RefusalReporter].
func (i *instance) ReportRefusals(ctx context.Context, report func(provider.Destination)) error {
	i.outbound.Refuse(report)
	return i.do(ctx, via.CallEgress, via.Egress{})
}

// Resize implements [provider.Resizer].
func (i *instance) Resize(ctx context.Context, limits provider.Limits) error {
	i.memoryLimit = max(i.memoryLimit, limits.Memory)
	return i.do(ctx, via.CallResize, limits)
}

// Measure implements [provider.RemoteMeter].
func (i *instance) Measure(ctx context.Context) (usage provider.Usage, _ error) {
	err := i.Ask(ctx, via.CallMeasure, via.None{}, &usage)
	return usage, err
}

// Mount implements [provider.Saver], as do the next five.
func (i *instance) Mount(ctx context.Context, n int, m provider.Mount) error {
	path, err := i.sendLayer(ctx, m.SourceID, m.Source)
	if err != nil {
		return err
	}
	return i.do(ctx, via.CallMount, via.Mount{Layer: n, Tree: path, Guest: m.Guest})
}

// Chown is never needed, since this side unpacks no tree.
func (*instance) Chown(context.Context, []provider.Entry) error { return errors.ErrUnsupported }

func (i *instance) Freeze(ctx context.Context) error { return i.do(ctx, via.CallFreeze, via.None{}) }
func (i *instance) Thaw(ctx context.Context) error   { return i.do(ctx, via.CallThaw, via.None{}) }

func (i *instance) Walk(ctx context.Context, dir string, skip []string, w provider.TreeWriter) error {
	return i.fetchTree(ctx, via.CallWalk, wire.Walk{Dir: dir, Skip: skip}, w)
}

func (i *instance) Changes(ctx context.Context, layers map[int]provider.TreeWriter) error {
	for n, w := range layers {
		if err := i.fetchTree(ctx, via.CallChanges, n, w); err != nil {
			return err
		}
	}
	return nil
}

// fetchTree makes a call whose answer is a tree's stream, and writes the tree to w.
func (i *instance) fetchTree(ctx context.Context, name string, args any, w provider.TreeWriter) error {
	return i.inCall(ctx, name, args, func(c wire.Call) error { return tree.Decode(c.Reader(ctx), w) })
}

// Checkpoint implements [provider.Checkpointer].
func (i *instance) Checkpoint(ctx context.Context, dir string, save func(provider.Checkpoint) error) error {
	defer os.Remove(i.diskPath())
	var taken provider.Checkpoint
	err := i.inCall(ctx, via.CallCheckpoint, via.None{}, func(c wire.Call) error {
		if err := c.Recv(ctx, &taken); err != nil {
			return err
		}
		if err := via.ReceiveMemory(roomForMemory(i.memoryLimit).reader(c.Reader(ctx)), dir); err != nil {
			return err
		}
		if taken.Disk != "" {
			taken.Disk = i.diskPath() // the far side must not get to name a file of this machine
			if err := via.ReceiveDisk(roomForFiles(i.record.Disk).reader(c.Reader(ctx)), taken.Disk); err != nil {
				return err
			}
		}
		return c.Recv(ctx, &via.None{})
	})
	if err != nil {
		return err
	}
	return save(taken)
}
