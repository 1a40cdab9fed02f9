//go:build linux

package image

import (
	"context"
	"io"
	"time"

	"github.com/sandbox/sandbox/provider"
)

const progressInterval = 100 * time.Millisecond

// A meter reports how much has been read, and stops when its context does.
type meter struct {
	ctx      context.Context
	r        io.Reader
	step     provider.Progress
	report   func(provider.Progress)
	reported time.Time
}

func (c library) meter(ctx context.Context, r io.Reader, step provider.Progress) *meter {
	return &meter{ctx: ctx, r: r, step: step, report: c.report}
}

func (m *meter) Read(p []byte) (int, error) {
	if err := m.ctx.Err(); err != nil {
		return 0, err
	}
	if m.step.Done < m.step.Total && time.Since(m.reported) >= progressInterval {
		m.reported = time.Now()
		m.report(m.step)
	}
	n, err := m.r.Read(p)
	m.step.Done += int64(n)
	return n, err
}

// finish reports the step as complete unless it failed, and returns err.
func (m *meter) finish(err error) error {
	if err == nil {
		m.step.Done = m.step.Total
		m.report(m.step)
	}
	return err
}
