//go:build linux

package supervisor

import (
	"context"
	"encoding/json"
	"errors"
	"io"

	"github.com/sandbox/sandbox/internal/engine/intercept"
)

// createInterceptor makes the interceptor, if the plan asks for one. It must run after mountChanges and before the
// first overlay is mounted.
func (s *supervisor) createInterceptor() (err error) {
	if s.Intercept != nil {
		s.interceptor, err = intercept.New(changesDir, *s.Intercept)
	}
	return err
}

// startInterceptor installs the interceptor's filter. It must be called on the thread that is about to start the
// runtime, which inherits the filter.
func (s *supervisor) startInterceptor() error {
	if s.interceptor == nil {
		return nil
	}
	if err := s.interceptor.Attach(); err != nil {
		return err
	}
	go func() { s.ended <- s.interceptor.Watch() }()
	return nil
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
