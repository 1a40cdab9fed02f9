package sandbox

import (
	"os"
	"path/filepath"
	"time"

	"github.com/sandbox/sandbox/internal/catalog"
	"github.com/sandbox/sandbox/internal/hostfs"
)

// Programs with different settings may share a state directory, as a service and the command do. One
// that is set to keep more than the defaults says so there. A program with the defaults then expires
// nothing by itself, so that a passing `sandbox ls` does not delete what the service is to keep.

func (s *shared) retentionPath() string { return filepath.Join(s.state.Path, "retention") }

// longerRetention is zero unless the settings may keep more than the defaults do.
func (c Config) longerRetention() time.Duration {
	keepsMore := c.Snapshots.Retention > catalog.DefaultRetention || c.MaxUnsaved > defaultMaxUnsaved ||
		c.Audit.Retention != 0 || c.Audit.MaxTotal != 0
	if !keepsMore {
		return 0
	}
	return max(catalog.DefaultRetention, c.Snapshots.Retention, c.Audit.Retention)
}

// declaredUntil gives the zero time if no program has declared a longer retention.
func (s *shared) declaredUntil() time.Time {
	text, _ := os.ReadFile(s.retentionPath())          // there may be none
	until, _ := time.Parse(time.RFC3339, string(text)) // it is then zero
	return until
}

// declareRetention holds for as long as that retention, and is renewed about once a day.
func (s *shared) declareRetention() {
	retention := s.cfg.longerRetention()
	until := time.Now().Add(retention)
	if retention == 0 || until.Sub(s.declaredUntil()) < 24*time.Hour {
		return
	}
	if err := hostfs.WriteDurably(s.retentionPath(), []byte(until.UTC().Format(time.RFC3339))); err != nil {
		s.cfg.Logger.Warn("cannot tell other programs of this one's retention", "error", err)
	}
}

// mayExpire reports whether this manager may, by itself, delete what its settings say has expired.
func (s *shared) mayExpire() bool {
	return s.cfg.longerRetention() > 0 || time.Now().After(s.declaredUntil())
}
