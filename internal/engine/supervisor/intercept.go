//go:build linux

package supervisor

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"slices"

	"github.com/moby/sys/mountinfo"

	"github.com/sandbox/sandbox/internal/engine/intercept"
	"github.com/sandbox/sandbox/internal/store/tree"
)

// createInterceptor makes the interceptor, if the plan asks for one. It must run after mountChanges and before the
// first overlay is mounted.
func (s *supervisor) createInterceptor() (err error) {
	if s.Intercept != nil {
		s.interceptor, err = intercept.New(changesDir, *s.Intercept)
	}
	return err
}

// startInterceptor installs the filter of the interceptor and the guard. It must be called on the thread that is
// about to start the runtime, which inherits the filter.
func (s *supervisor) startInterceptor() error {
	if s.interceptor == nil && s.Guard == nil {
		return nil
	}
	if s.Guard != nil && !s.Guard.SharesKernel { // gVisor starts once the binds are mounted
		isBound, err := s.isOverlayBound()
		if err != nil {
			return err
		}
		s.Guard.AllOverlaysAreGuests = !isBound
	}
	if err := intercept.Attach(s.interceptor, s.Guard); err != nil || s.interceptor == nil {
		return err
	}
	go func() { s.ended <- s.interceptor.Watch() }()
	return nil
}

// isOverlayBound reports whether a writable bind is, or has a mount in it that is, an overlay of the host's.
func (s *supervisor) isOverlayBound() (bool, error) {
	overlays, err := mountinfo.GetMounts(mountinfo.FSTypeFilter("overlay"))
	for i, b := range s.Binds {
		isInBind := func(m *mountinfo.Info) bool { return tree.Within(BindSource(i), m.Mountpoint) }
		if b.Writable && slices.ContainsFunc(overlays, isInBind) {
			return true, nil
		}
	}
	return false, err
}

// DiskUsage returns the bytes that count toward the limit in the plan's Intercept.
func (p *Process) DiskUsage(ctx context.Context) (used int64, _ error) {
	err := p.call(ctx, request{DiskUsage: true}, func(r io.Reader) error {
		err := json.NewDecoder(r).Decode(&used)
		if errors.Is(err, io.EOF) {
			return io.ErrUnexpectedEOF // the reply says why
		}
		return err
	})
	return used, err
}

// writeDiskUsage answers the request of [Process.DiskUsage].
func (s *supervisor) writeDiskUsage(w io.Writer) error {
	if s.interceptor == nil {
		return errors.New("the supervisor does not measure this sandbox's files")
	}
	return json.NewEncoder(w).Encode(s.interceptor.Used())
}
