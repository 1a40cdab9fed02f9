package sandbox

import (
	"cmp"
	"encoding/json"
	"math"
	"os"
	"path/filepath"
	"time"

	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
)

// Programs with different settings may share a state directory, as a service and the command do. One
// that is set to keep more than the defaults says so there, for each limit. A program with a lower limit
// then does not apply it by itself, so that a passing `sandbox ls` does not delete what the service keeps.

// A keepLimit is one of the settings that say how much is kept. Its value is its key in the file "retention".
type keepLimit string

const (
	snapshotAge  keepLimit = "snapshotAge"
	logAge       keepLimit = "logAge"
	logBytes     keepLimit = "logBytes"
	remainsBytes keepLimit = "remainsBytes"
)

// A declaration is the highest value that a program has for a keepLimit, in nanoseconds or bytes.
type declaration struct {
	Value int64     `json:"value"`
	Until time.Time `json:"until"`
}

// keepLimits gives zero for logBytes if that is the default.
func (c Config) keepLimits() map[keepLimit]int64 {
	total := c.Audit.MaxTotal
	if total < 0 || total == 0 && c.Audit.Retention != 0 {
		total = math.MaxInt64
	}
	return map[keepLimit]int64{
		snapshotAge:  int64(cmp.Or(c.Snapshots.Retention, catalog.DefaultRetention)),
		logAge:       int64(cmp.Or(c.Audit.Retention, catalog.DefaultRetention)),
		logBytes:     total,
		remainsBytes: cmp.Or(c.MaxUnsaved, defaultMaxUnsaved),
	}
}

func (s *shared) retentionPath() string { return filepath.Join(s.state.Path, "retention") }

// declarations returns those that have not lapsed.
func (s *shared) declarations() map[keepLimit]declaration {
	declared := map[keepLimit]declaration{}
	text, _ := os.ReadFile(s.retentionPath()) // there may be none
	_ = json.Unmarshal(text, &declared)       // a damaged file is replaced within a minute
	for limit, d := range declared {
		if time.Now().After(d.Until) {
			delete(declared, limit)
		}
	}
	return declared
}

// declareRetention holds for as long as the longest retention, and is renewed about once a day.
func (s *shared) declareRetention() {
	until := time.Now().Add(max(catalog.DefaultRetention, s.cfg.Snapshots.Retention, s.cfg.Audit.Retention))
	declared, defaults := s.declarations(), Config{}.keepLimits()
	hasChanged := false
	for limit, value := range s.cfg.keepLimits() {
		old := declared[limit]
		isDue := value > old.Value || value == old.Value && until.Sub(old.Until) > 24*time.Hour
		if value > defaults[limit] && isDue {
			declared[limit] = declaration{value, until}
			hasChanged = true
		}
	}
	if !hasChanged {
		return
	}
	text, _ := json.Marshal(declared) // it has only numbers and times
	if err := hostfs.WriteDurably(s.retentionPath(), text); err != nil {
		s.cfg.Logger.Warn("cannot tell other programs of this one's retention", "error", err)
	}
}

// mayApply reports whether this manager may, by itself, delete what is past its own limits.
func (s *shared) mayApply(limits ...keepLimit) bool {
	declared, own := s.declarations(), s.cfg.keepLimits()
	for _, limit := range limits {
		if declared[limit].Value > own[limit] {
			return false
		}
	}
	return true
}
