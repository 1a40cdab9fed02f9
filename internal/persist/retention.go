package persist

import (
	"cmp"
	"encoding/json"
	"maps"
	"math"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
)

// Programs with different settings may share a state directory, as a service and the command do. One
// that is set to keep more than the defaults declares so there, for each limit. A program with a lower limit
// then does not apply it by itself, so that a passing `sandbox ls` does not delete what the service keeps.

// Retention holds a manager's limits on what is kept. A zero field is the default.
type Retention struct {
	Snapshots, Logs time.Duration
	// MaxLogs is as [audit.Options.MaxTotal].
	MaxLogs    int64
	MaxRemains int64
}

// A Limit is one field of a Retention. Its value is its key in the file "retention".
type Limit string

// The limits.
const (
	SnapshotAge  Limit = "snapshotAge"
	LogAge       Limit = "logAge"
	LogBytes     Limit = "logBytes"
	RemainsBytes Limit = "remainsBytes"
)

// Limits lists every Limit.
var Limits = []Limit{SnapshotAge, LogAge, LogBytes, RemainsBytes}

// SnapshotAge returns how long a snapshot is kept after its last use.
func (r Retention) SnapshotAge() time.Duration { return cmp.Or(r.Snapshots, catalog.DefaultRetention) }

func (r Retention) maxRemains() int64 { return cmp.Or(r.MaxRemains, 20<<30) }

// values returns each limit in nanoseconds or bytes. LogBytes is zero if it is the default.
func (r Retention) values() map[Limit]int64 {
	logBytes := r.MaxLogs
	if logBytes < 0 || logBytes == 0 && r.Logs != 0 {
		logBytes = math.MaxInt64
	}
	return map[Limit]int64{
		SnapshotAge:  int64(r.SnapshotAge()),
		LogAge:       int64(cmp.Or(r.Logs, catalog.DefaultRetention)),
		LogBytes:     logBytes,
		RemainsBytes: r.maxRemains(),
	}
}

// A declaration is the highest value that any program has for a Limit.
type declaration struct {
	Value int64     `json:"value"`
	Until time.Time `json:"until"`
}

func (s *Store) retentionPath() string { return filepath.Join(s.opts.State.Path, "retention") }

// declarations returns those that have not lapsed.
func (s *Store) declarations() map[Limit]declaration {
	declared := map[Limit]declaration{}
	text, _ := os.ReadFile(s.retentionPath()) // there may be none
	_ = json.Unmarshal(text, &declared)       // a damaged file is replaced within a minute
	maps.DeleteFunc(declared, func(_ Limit, d declaration) bool { return time.Now().After(d.Until) })
	return declared
}

// DeclareRetention declares the limits that are above the defaults. A declaration
// holds for as long as the longest retention, and is renewed about once a day.
func (s *Store) DeclareRetention() {
	own := s.opts.Retention
	until := time.Now().Add(max(catalog.DefaultRetention, own.Snapshots, own.Logs))
	declared, defaults := s.declarations(), Retention{}.values()
	hasChanged := false
	for limit, value := range own.values() {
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
		s.opts.Logger.Warn("cannot tell other programs of this one's retention", "error", err)
	}
}

// MayApply reports whether this manager may, by itself, delete what is past some of its own limits.
func (s *Store) MayApply(limits ...Limit) bool {
	declared, own := s.declarations(), s.opts.Retention.values()
	return !slices.ContainsFunc(limits, func(limit Limit) bool { return declared[limit].Value > own[limit] })
}
