//go:build linux

package image

import (
	"context"
	"io"
	"time"

	"github.com/sandbox/sandbox/provider"
)

// progressInterval is the least time between two reports on one step.
const progressInterval = 100 * time.Millisecond

// A progressReader reports how much has been read, and fails once its context has ended.
type progressReader struct {
	ctx      context.Context
	r        io.Reader
	step     provider.Progress
	report   func(provider.Progress)
	reported time.Time
}

// progressReader returns a reader of r that reports on step. It reports nothing for a step without a Total.
func (c imageCache) progressReader(ctx context.Context, r io.Reader, step provider.Progress) *progressReader {
	return &progressReader{ctx: ctx, r: r, step: step, report: c.report}
}

func (m *progressReader) Read(p []byte) (int, error) {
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
func (m *progressReader) finish(err error) error {
	if err == nil {
		m.step.Done = m.step.Total
		m.report(m.step)
	}
	return err
}
